//! What is compared.

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

/// The memory that each engine gets.
#[derive(Clone, Copy)]
pub enum Memory {
    /// Enough for the whole model.
    All,
    /// For the whole process.
    Budget(u64),
    /// The whole trunk, and this many experts.
    Slots(u64),
}

/// One row of a table.
#[derive(Clone, Copy)]
pub struct Setting {
    pub memory: Memory,
    pub prompt: usize,
    pub decoded: usize,
}

pub struct Case {
    /// Also the stem of its models' file names.
    pub name: &'static str,
    /// The arguments of `wastenot synth` for its model, or none if that is the demo model.
    pub synth: &'static [&'static str],
    /// Whether we replay the routing trace.
    pub traced: bool,
    pub settings: &'static [Setting],
    /// Budgets at which decoding alone is compared, for the chart.
    pub sweep: &'static [u64],
}

pub const CASES: [Case; 4] = [
    Case {
        name: "a",
        synth: &["kimi-linear", "--experts", "64"],
        traced: false,
        settings: &[Setting { memory: Memory::All, prompt: 256, decoded: 64 }],
        sweep: &[],
    },
    Case {
        name: "b",
        synth: &["kimi-linear"],
        traced: true,
        settings: &[
            Setting { memory: Memory::Budget(4 * GIB), prompt: 128, decoded: 128 },
            Setting { memory: Memory::Budget(4 * GIB), prompt: 2048, decoded: 128 },
            Setting { memory: Memory::Budget(1915 * MIB), prompt: 128, decoded: 128 },
        ],
        sweep: &[512 * MIB, GIB, 1915 * MIB, 4 * GIB, 8 * GIB, 12 * GIB],
    },
    Case {
        name: "c",
        synth: &["k3", "--layers", "5", "--experts", "224"],
        traced: false,
        settings: &[Setting { memory: Memory::Slots(64), prompt: 64, decoded: 32 }],
        sweep: &[],
    },
    Case {
        name: "d",
        synth: &[],
        traced: false,
        settings: &[Setting { memory: Memory::All, prompt: 512, decoded: 128 }],
        sweep: &[],
    },
];

impl Memory {
    pub fn label(self) -> String {
        match self {
            Self::All => "all in RAM".into(),
            Self::Budget(bytes) => format!("{} GiB", (gibibytes(bytes) * 100.0).round() / 100.0),
            Self::Slots(slots) => format!("{slots} slots"),
        }
    }
}

pub fn gibibytes(bytes: u64) -> f64 {
    bytes as f64 / GIB as f64
}
