//! The rate of a core's int8 dot step, on registers alone.
#![allow(unsafe_code)]

use wastenot_simd::Isa;

#[cfg(not(target_arch = "x86_64"))]
pub fn multiply_adds_a_second(_: Isa) -> Option<f64> {
    None
}

#[cfg(target_arch = "x86_64")]
pub fn multiply_adds_a_second(isa: Isa) -> Option<f64> {
    use wastenot_simd::InstructionSet;

    const ROUNDS: usize = 1 << 20;
    /// Repeats a step of `$bytes` products on twelve independent sums.
    macro_rules! peak {
        ($bytes:literal, $($step:literal),+) => {
            // SAFETY: `isa` proves that the CPU has these instructions, which touch only the registers named.
            crate::rate(ROUNDS * 12 * $bytes, 10, || unsafe {
                std::arch::asm!(
                    "2:", ".irp sum, 0,1,2,3,4,5,6,7,8,9,10,11", $($step,)+ ".endr", "dec rax", "jnz 2b",
                    "vzeroupper", inout("rax") ROUNDS => _, clobber_abi("sysv64"), options(nomem, nostack),
                );
            })
        };
    }
    Some(match isa.set() {
        InstructionSet::Avx512 => peak!(64, r"vpdpbusd zmm\sum, zmm14, zmm15"),
        InstructionSet::AvxVnni => peak!(32, r"{{vex}} vpdpbusd ymm\sum, ymm14, ymm15"),
        // Widening the sums takes a third of the multipliers' turns.
        InstructionSet::Avx2 => peak!(
            64,
            "vpmaddubsw ymm12, ymm14, ymm15",
            "vpmaddubsw ymm13, ymm14, ymm15",
            "vpaddw ymm12, ymm12, ymm13",
            "vpmaddwd ymm12, ymm12, ymm15",
            r"vpaddd ymm\sum, ymm\sum, ymm12"
        ),
        _ => return None,
    })
}
