//! The instruction sets that have kernels, and the choice among them at run time.

use cohort_ops::{Error, Result};

/// Names an instruction set to use instead of the best one.
const OVERRIDE: &str = "COHORT_CPU";

/// An instruction set that this CPU has: there is no other way to get one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Isa(Level);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Level {
    #[cfg(target_arch = "x86_64")]
    Avx512Bf16,
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "aarch64")]
    Neon,
    Portable,
}

impl Isa {
    /// Best first. The portable one is always there.
    pub fn available() -> Vec<Self> {
        #[cfg(target_arch = "x86_64")]
        let avx2 = is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma");
        #[cfg(target_arch = "x86_64")]
        let avx512 = is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bw");
        // AMD's cores multiply bf16 pairs at twice the rate of f32 values, and Intel's at half of it.
        #[cfg(target_arch = "x86_64")]
        let (faster, slower) = {
            let pairs = (Level::Avx512Bf16, avx512 && is_x86_feature_detected!("avx512bf16"));
            let singles = (Level::Avx512, avx512);
            // The vendor's name begins in `ebx`, and Intel's is "GenuineIntel".
            let is_intel = std::arch::x86_64::__cpuid(0).ebx.to_le_bytes() == *b"Genu";
            if is_intel { (singles, pairs) } else { (pairs, singles) }
        };
        let levels = [
            #[cfg(target_arch = "x86_64")]
            faster,
            #[cfg(target_arch = "x86_64")]
            slower,
            #[cfg(target_arch = "x86_64")]
            (Level::Avx2, avx2),
            #[cfg(target_arch = "aarch64")]
            (Level::Neon, true),
            (Level::Portable, true),
        ];
        levels.into_iter().filter(|&(_, present)| present).map(|(level, _)| Self(level)).collect()
    }

    pub fn choose() -> Result<Self> {
        let available = Self::available();
        let Some(wanted) = std::env::var_os(OVERRIDE).filter(|name| !name.is_empty()) else {
            return Ok(available[0]);
        };
        available.iter().copied().find(|isa| wanted.eq_ignore_ascii_case(isa.name())).ok_or_else(|| {
            let names: Vec<_> = available.iter().map(|isa| isa.name()).collect();
            Error::Unavailable(format!(
                "{OVERRIDE}={wanted:?} is not an instruction set of this CPU; unset it, or choose from {}",
                names.join(", ")
            ))
        })
    }

    pub fn name(self) -> &'static str {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Level::Avx512Bf16 => "avx512bf16",
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => "avx512",
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => "avx2",
            #[cfg(target_arch = "aarch64")]
            Level::Neon => "neon",
            Level::Portable => "portable",
        }
    }

    /// Whether it multiplies and adds in one instruction. Without one, `mul_add` is a slow call.
    pub(crate) fn fuses(self) -> bool {
        self.0 != Level::Portable
    }

    pub(crate) fn level(self) -> Level {
        self.0
    }

    /// Runs `work` in a function that is compiled for this instruction set. See [`vectorised`].
    #[inline(always)]
    pub(crate) fn enable<R>(self, work: impl FnOnce() -> R) -> R {
        #[cfg(target_arch = "x86_64")]
        {
            #[target_feature(enable = "avx512f,avx512bw")]
            fn avx512<R>(work: impl FnOnce() -> R) -> R {
                work()
            }
            #[target_feature(enable = "avx2,fma")]
            fn avx2<R>(work: impl FnOnce() -> R) -> R {
                work()
            }
            match self.0 {
                // SAFETY: `available` found these features.
                Level::Avx512Bf16 | Level::Avx512 => return unsafe { avx512(work) },
                // SAFETY: as above.
                Level::Avx2 => return unsafe { avx2(work) },
                Level::Portable => {}
            }
        }
        work()
    }
}

/// Compiles plain loops once for each instruction set. The functions that they call must be `#[inline(always)]`.
macro_rules! vectorised {
    ($isa:expr, $work:expr) => {
        $isa.enable(
            #[inline(always)]
            || $work,
        )
    };
}
pub(crate) use vectorised;
