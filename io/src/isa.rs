//! Which instruction sets this CPU runs.

use wastenot_simd::{InstructionSet, Isa};

fn is_supported(set: InstructionSet) -> bool {
    #[cfg(target_arch = "aarch64")]
    use std::arch::is_aarch64_feature_detected as has;
    #[cfg(target_arch = "x86_64")]
    use std::arch::is_x86_feature_detected as has;
    match set {
        InstructionSet::Scalar => true,
        #[cfg(target_arch = "x86_64")]
        InstructionSet::Sse4 => has!("sse4.1"),
        #[cfg(target_arch = "x86_64")]
        InstructionSet::Avx2 => has!("avx2") && has!("fma"),
        #[cfg(target_arch = "x86_64")]
        InstructionSet::AvxVnni => is_supported(InstructionSet::Avx2) && has!("avxvnni"),
        #[cfg(target_arch = "x86_64")]
        InstructionSet::Avx512 => {
            has!("avx512f") && has!("avx512bw") && has!("avx512vnni") && has!("avx512vbmi")
        }
        #[cfg(target_arch = "aarch64")]
        InstructionSet::Neon => has!("neon"),
        #[cfg(target_arch = "aarch64")]
        InstructionSet::NeonDotprod => has!("dotprod"),
        #[cfg(target_arch = "aarch64")]
        InstructionSet::NeonI8mm => has!("dotprod") && has!("i8mm"),
        _ => false,
    }
}

/// Every instruction set that this CPU runs, from the slowest to the fastest.
#[allow(unsafe_code)]
pub fn supported() -> impl DoubleEndedIterator<Item = Isa> {
    // SAFETY: `is_supported` has just detected every feature of the set.
    InstructionSet::ALL.into_iter().filter(|&set| is_supported(set)).map(|set| unsafe { Isa::assume(set) })
}

/// The fastest instruction set that this CPU runs.
pub fn fastest() -> Isa {
    supported().next_back().unwrap_or(Isa::SCALAR)
}
