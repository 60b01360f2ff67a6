//! Instruction sets: the token that proves one is present, and the dispatch on it.

#[cfg(target_arch = "x86_64")]
pub(crate) mod avx2;
#[cfg(target_arch = "x86_64")]
pub(crate) mod avx512;
#[cfg(all(target_arch = "aarch64", target_feature = "neon"))]
pub(crate) mod neon;
#[cfg(target_arch = "x86_64")]
mod pairs;
pub(crate) mod scalar;
#[cfg(target_arch = "x86_64")]
pub(crate) mod sse4;
mod steps;

pub(crate) use steps::{MAX_LANES, Simd};

/// An instruction set that has kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InstructionSet {
    /// Plain Rust, for any CPU.
    Scalar,
    /// SSE4.1.
    Sse4,
    /// AVX2 and FMA.
    Avx2,
    /// AVX2, FMA and AVX-VNNI.
    AvxVnni,
    /// AVX-512 F, BW, VNNI and VBMI.
    Avx512,
    /// NEON alone.
    Neon,
    /// NEON and dotprod.
    NeonDotprod,
    /// NEON, dotprod and i8mm.
    NeonI8mm,
}

impl InstructionSet {
    /// Every set, slower before faster within each architecture.
    pub const ALL: [Self; 8] = [
        Self::Scalar,
        Self::Sse4,
        Self::Avx2,
        Self::AvxVnni,
        Self::Avx512,
        Self::Neon,
        Self::NeonDotprod,
        Self::NeonI8mm,
    ];

    /// The name that users type.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Scalar => "scalar",
            Self::Sse4 => "sse4",
            Self::Avx2 => "avx2",
            Self::AvxVnni => "avx-vnni",
            Self::Avx512 => "avx512",
            Self::Neon => "neon",
            Self::NeonDotprod => "neon-dotprod",
            Self::NeonI8mm => "neon-i8mm",
        }
    }
}

/// An instruction set that this CPU is known to run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Isa(InstructionSet);

impl Isa {
    /// The set that needs no detection.
    pub const SCALAR: Self = Self(InstructionSet::Scalar);

    /// Takes the host's word, since detection needs an operating system.
    ///
    /// # Safety
    /// The CPU and the operating system support every feature that the documentation of `set` lists.
    #[allow(unsafe_code)]
    pub const unsafe fn assume(set: InstructionSet) -> Self {
        Self(set)
    }

    /// Which set this is.
    pub const fn set(self) -> InstructionSet {
        self.0
    }
}

/// Compiles `$body` once for each instruction set, with `$s` as its [`Simd`], and runs that of `$isa`.
///
/// Whatever the body calls with `$s` must be `#[inline(always)]`, closures too, or it loses the target
/// features and each intrinsic becomes a call.
macro_rules! dispatch {
    ($isa:expr, |$s:ident| $body:expr) => {{
        let isa: $crate::Isa = $isa;
        'ran: {
            #[cfg(target_arch = "x86_64")]
            dispatch!(
                @try 'ran, isa, $s, $body,
                avx512::Avx512, avx2::Avx2::<true>, avx2::Avx2::<false>, sse4::Sse4
            );
            #[cfg(all(target_arch = "aarch64", target_feature = "neon"))]
            dispatch!(
                @try 'ran, isa, $s, $body,
                neon::Neon::<true, true>, neon::Neon::<true, false>, neon::Neon::<false, false>
            );
            dispatch!(@try 'ran, isa, $s, $body, scalar::Scalar);
            unreachable!("{} belongs to another architecture", isa.set().name())
        }
    }};
    (@try $ran:lifetime, $isa:ident, $s:ident, $body:expr, $($module:ident::$token:ty),+) => {{$(
        if let Some($s) = { use $crate::isa::$module::*; <$token>::of($isa) } {
            break $ran $crate::isa::Simd::enter($s, #[inline(always)] || $body);
        }
    )+}};
}
pub(crate) use dispatch;

/// Repeats `$body` with `$index` as each literal, where the loop must not be left to the optimiser's choice.
macro_rules! unroll {
    (for $index:ident in [$($value:literal),+] $body:block) => {$({
        let $index: usize = $value;
        $body
    })+};
}
pub(crate) use unroll;
