//! The plan is the allocation: no more is needed, and nothing in it is assumed.

use proptest::prelude::*;
use wastenot_core::{Error, Options, Plan};
use wastenot_harness::engine::{Converted, Recording, options};
use wastenot_harness::random::any_architecture;
use wastenot_harness::storage::{Blocking, Rig};
use wastenot_harness::{Fixture, seeded};
use wastenot_io::config::ModelConfig;
use wastenot_io::convert::Settings;
use wastenot_io::pages::Pages;

prop_compose! {
    fn any_options()(
        (context, sequences, threads) in (1..600usize, 1..20usize, 1..9usize),
        (exact, image_patches, align_bits) in (any::<bool>(), 0..40usize, 6..=14u32),
        expert_slots in proptest::option::of(0..40usize),
    ) -> Options {
        let read_align = 1 << align_bits;
        Options { sequences, threads, exact, image_patches, expert_slots, read_align, ..Options::new(context) }
    }
}

proptest! {
    #![proptest_config(seeded(128))]

    #[test]
    fn a_plan_fits_its_budget_and_needs_exactly_its_total(
        architecture in any_architecture(), options in any_options(), surplus in 0..6u64 << 20, shift in 0..8u32,
    ) {
        let config = ModelConfig::from_json(architecture.config).unwrap();
        let layout = Settings { strip_bytes: 4096, ..Settings::default() }.expected_layout(&config);
        let refusal = |needed_bytes| Some(Error::TooLittleMemory { needed_bytes, given_bytes: needed_bytes - 1 });
        let floor = Plan::floor(layout, options).usage().total;
        prop_assert_eq!(Plan::within(layout, options, floor - 1).err(), refusal(floor));

        for budget in [floor, floor + (surplus >> shift)] {
            let plan = Plan::within(layout, options, budget).unwrap();
            let total = plan.usage().total;
            prop_assert!(total <= budget);
            let open = |bytes| Rig::over(&plan, Pages::new(bytes as usize).unwrap(), ()).err();
            prop_assert_eq!((open(total - 1), open(total)), (refusal(total), None));
        }
    }
}

/// Slots and strips are whole, so budgets that differ by less than a few of them may go either way.
#[test]
fn more_budget_streams_less_of_the_real_models() {
    for (name, step) in [("k3", 1 << 30), ("kimi-linear", 32 << 20)] {
        let layout = Settings::default().expected_layout(&ModelConfig::preset(name).unwrap());
        let options = Options { context: 4096, ..options(false) };
        let floor = Plan::floor(layout, options).usage();
        let (mut budget, mut streamed) = (floor.total, floor.streamed_trunk);
        while streamed > 0 {
            budget += step;
            let usage = Plan::within(layout, options, budget).unwrap().usage();
            assert!(
                usage.total <= budget && usage.streamed_trunk < streamed,
                "{name} in {budget}: {usage:?}"
            );
            streamed = usage.streamed_trunk;
        }
    }
}

#[test]
fn an_absurd_context_is_refused_and_does_not_wrap() {
    let layout = Settings::default().expected_layout(&ModelConfig::preset("k3").unwrap());
    for context in [usize::MAX / 2 + 1, usize::MAX] {
        let plan = Plan::within(layout, Options::new(context), 1 << 40);
        assert!(matches!(plan, Err(Error::TooLittleMemory { .. })));
    }
}

#[test]
fn memory_full_of_garbage_gives_the_same_logits_and_state() {
    for fixture in Fixture::ALL {
        let converted = Converted::new(&fixture.path(), Settings::default());
        let tokens = fixture.golden().ids("p19.tokens");
        for (exact, share) in [(false, 0.0), (false, 1.0), (true, 0.5)] {
            let plan = converted.plan(options(exact), share);
            // Zeros, NaNs, and floats near the largest.
            let [clean, nans, huge] = [0, 0xff, 0x7f].map(|byte| {
                let (mut memory, mut recording) =
                    (Pages::new(plan.usage().total as usize).unwrap(), Recording::default());
                memory.fill(byte);
                let mut rig = Rig::over(&plan, memory, Blocking::new(&*converted.container)).unwrap();
                tokens.chunks(18).for_each(|tokens| rig.feed(tokens, &mut recording).unwrap());
                (recording.logit_bits().to_vec(), rig.engine.sequences()[0].state().concat())
            });
            assert!(clean == nans && clean == huge, "{fixture:?}, exact: {exact}, share: {share}");
        }
    }
}
