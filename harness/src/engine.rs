//! Converts a checkpoint, opens the engine on it, and records what it computes.

use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Arc;

use tempfile::TempDir;
use wastenot_core::layout::Layout;
use wastenot_core::{Logits, Observer, Options, Place, Plan, Route, Run};
use wastenot_io::checkpoint::Folder;
use wastenot_io::container::Container;
use wastenot_io::convert::{Settings, StoredModel, convert};
use wastenot_io::pool::Pool;
use wastenot_io::runner::Runner;
use wastenot_io::{RECORD_ALIGN, isa};
use wastenot_simd::{Grid, Isa};

/// A container in a temporary folder.
pub struct Converted {
    /// Its records.
    pub container: Arc<Container>,
    /// What they hold.
    pub layout: Layout,
    _folder: TempDir,
}

impl Converted {
    /// Strips are as small as can be, so that even tiny matrices lie in several records.
    pub fn new(checkpoint: &Path, settings: Settings) -> Self {
        let (folder, settings) =
            (tempfile::tempdir().unwrap(), Settings { strip_bytes: 16 << 10, ..settings });
        convert(
            &Folder::open(checkpoint).unwrap(),
            folder.path(),
            &settings,
            &[],
            2,
            isa::fastest(),
            &|_| {},
        )
        .unwrap();
        let container = Arc::new(Container::open(folder.path(), false).unwrap());
        Self { layout: StoredModel::of(&container).unwrap().layout, container, _folder: folder }
    }

    /// The plan with a share, from 0 to 1, of the memory between the floor and all that the model can use.
    pub fn plan(&self, options: Options, share: f64) -> Plan {
        let floor = Plan::floor(self.layout, options).usage().total;
        let all = Plan::within(self.layout, options, u64::MAX / 2).unwrap().usage().total;
        let budget = if share == 1.0 {
            u64::MAX / 2
        } else {
            floor + (all.saturating_sub(floor) as f64 * share) as u64
        };
        Plan::within(self.layout, options, budget).unwrap()
    }

    /// Opens the engine.
    pub fn open(&self, plan: &Plan, isa: Isa) -> Runner {
        Runner::new(self.container.clone(), plan, isa, Pool::new(plan.options().threads).unwrap()).unwrap()
    }

    /// Opens the engine with all the memory that it can use.
    pub fn open_whole(&self, options: Options) -> Runner {
        self.open(&self.plan(options, 1.0), isa::fastest())
    }
}

/// Two threads, and room for the fixtures' prompts and images.
pub fn options(exact: bool) -> Options {
    Options { threads: 2, exact, image_patches: 256, read_align: RECORD_ALIGN, ..Options::new(300) }
}

/// All that an observer sees, flattened in the order that it comes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Recording {
    /// `[position][token]`.
    pub logits: Vec<f32>,
    /// `[layer][position][channel]`, for a single pass.
    pub hidden: Vec<f32>,
    /// `[layer with experts][position][rank]`, for a single pass.
    pub routes: Vec<Route>,
}

impl Recording {
    /// Runs `tokens` from the start of sequence 0, with logits at every position.
    pub fn of(runner: &mut Runner, tokens: &[u32]) -> Self {
        let mut recording = Self::default();
        runner.reset(0);
        runner.feed(Run::text(0, tokens, Logits::All), &mut recording).unwrap();
        recording
    }

    /// The logits as bits, to compare exactly.
    pub fn logit_bits(&self) -> &[u32] {
        bytemuck::cast_slice(&self.logits)
    }
}

impl Observer for Recording {
    fn logits(&mut self, _: Place, logits: &[f32]) {
        self.logits.extend(logits);
    }

    fn routed(&mut self, _: usize, _: Place, routes: &mut [Route]) {
        self.routes.extend(&*routes);
    }

    fn layer_done(&mut self, _: usize, hidden: Grid<'_>) -> ControlFlow<()> {
        self.hidden.extend((0..hidden.rows()).flat_map(|row| hidden.row(row)));
        ControlFlow::Continue(())
    }
}
