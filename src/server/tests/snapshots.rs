//! Starting from what has been computed, and never from anything else.

use super::*;

/// The cached tokens of an answer that is the cold one.
#[track_caller]
fn cached(tiny: &Tiny, served: &Served, request: &Value) -> u64 {
    let answer = served.client.chat(request);
    tiny.assert_is_cold_answer(request, &answer);
    answer.cached_tokens()
}

#[test]
fn a_request_starts_from_the_longest_true_prefix_and_a_new_chat_from_nothing() {
    let tiny = Tiny::new("kimi-linear");
    let served = tiny.serve(Settings { parallel: Some(1), ..Settings::default() });
    let (rules, question) = (prose("Rule", 500), prose("Why", 100));
    assert_eq!(cached(&tiny, &served, &under_rules(&question)), 0);
    assert_eq!(cached(&tiny, &served, &under_rules("Other")), 509);
    assert_eq!(cached(&tiny, &served, &ask("Other")), 0);
    let later = [("system", &*rules), ("user", &question), ("assistant", "So."), ("user", "And?")];
    assert_eq!(cached(&tiny, &served, &chat(&later)), 616);
    assert_eq!(
        cached(&tiny, &served, &chat(&[("system", &rules.replacen('R', "r", 1)), ("user", &question)])),
        0
    );
}

#[test]
fn the_next_turn_computes_only_its_new_tokens_even_without_snapshots() {
    let served = Tiny::new("kimi-linear").serve(Settings { snapshot_bytes: Some(0), ..Settings::default() });
    served.script("So.<|im_end|>");
    let first = served.client.chat(&ask("Why?")).json();
    served.client.chat(&ask("Something else"));
    let second = served.client.chat(&chat(&[("user", "Why?"), ("assistant", "So."), ("user", "And?")]));
    assert_eq!(first["usage"]["total_tokens"], second.cached_tokens() + 1);
}

#[test]
fn prompts_that_part_inside_a_turn_leave_a_snapshot_there() {
    let tiny = Tiny::new("kimi-linear");
    let served = tiny.serve(Settings::default());
    let counts = ["a", "b", "c"].map(|end| cached(&tiny, &served, &ask(&(prose("Text", 300) + end))));
    assert_eq!(counts, [0, 0, 306]);
}

#[test]
fn requests_that_arrive_together_compute_their_common_start_once() {
    let served = Tiny::new("kimi-linear").serve(Settings::default());
    let _first = served.hold_after(1, || served.client.queue(&ask("Hi")));
    let pending = ["A", "B", "C"].map(|question| served.client.queue(&under_rules(question)));
    served.release();
    assert_eq!(pending.map(|pending| pending.finish().cached_tokens()), [0, 509, 509]);
}

#[test]
fn snapshots_stay_within_their_memory_and_the_costliest_stays() {
    let tiny = Tiny::new("kimi-linear");
    let limit = 3 * Model::open(tiny.folder.path(), &options()).unwrap().snapshot_bytes(600);
    let served = tiny.serve(Settings { snapshot_bytes: Some(limit), ..Settings::default() });
    for turn in 0..8 {
        let answer = served.client.chat(&under_rules(&prose(&turn.to_string(), 70)));
        assert_eq!(answer.cached_tokens(), if turn == 0 { 0 } else { 509 });
        assert!((1..=limit).contains(&served.shared.metrics.snapshot_bytes.get()));
    }
}

#[test]
fn a_folder_survives_restarts_but_damage_and_other_models_are_refused() {
    let (tiny, folder) = (Tiny::new("kimi-linear"), TempDir::new().unwrap());
    let settings = Settings { snapshot_folder: Some(folder.path().into()), ..Settings::default() };
    let after_restart =
        |tiny: &Tiny, question| cached(tiny, &tiny.serve(settings.clone()), &under_rules(question));
    let files = || state_files(folder.path());
    assert_eq!([after_restart(&tiny, "A"), after_restart(&tiny, "B")], [0, 509]);

    let [ours] = &files()[..] else { panic!("{:?}", files()) };
    let mut bytes = fs::read(ours).unwrap();
    *bytes.iter_mut().nth_back(100).unwrap() ^= 1;
    fs::write(ours, bytes).unwrap();
    assert_eq!([after_restart(&tiny, "C"), after_restart(&tiny, "D")], [0, 509]);

    // The same shapes with other weights, even under the name that it looks for.
    let other = Tiny::with(
        "kimi-linear",
        &convert::Settings { expert_bits: convert::Bits::Eight, ..convert::Settings::native() },
    );
    assert_eq!(after_restart(&other, "A"), 0);
    fs::copy(ours, files().into_iter().find(|file| file != ours).unwrap()).unwrap();
    assert_eq!(after_restart(&other, "A"), 0);

    drop(other.serve(Settings { snapshot_folder_bytes: 0, ..settings.clone() }));
    assert_eq!(files(), std::slice::from_ref(ours));
}

#[test]
fn two_models_in_one_process_do_not_change_each_other() {
    let models = ["k3", "kimi-linear"].map(Tiny::new);
    let servers = models.each_ref().map(|tiny| tiny.serve(Settings::default()));
    let pending = servers.each_ref().map(|served| served.client.start(&under_rules("Hi")));
    for (tiny, pending) in models.iter().zip(pending) {
        tiny.assert_is_cold_answer(&under_rules("Hi"), &pending.finish());
    }
}
