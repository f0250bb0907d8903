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
    Amx,
    /// AMX's kernel on a matrix unit that is written in plain loops.
    #[cfg(all(test, target_arch = "x86_64"))]
    AmxStandIn,
    #[cfg(target_arch = "x86_64")]
    Avx512Bf16,
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "aarch64")]
    NeonBf16,
    #[cfg(target_arch = "aarch64")]
    Neon,
    Portable,
}

/// Those with vectors that this CPU has, best first.
#[cfg(target_arch = "x86_64")]
fn vector_levels() -> Vec<Level> {
    let avx2 = is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma");
    let avx512 = is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bw");
    let has_pairs = avx512 && is_x86_feature_detected!("avx512bf16");
    let amx = (has_pairs && crate::tile::amx::is_usable()).then_some(Level::Amx);
    let pairs = has_pairs.then_some(Level::Avx512Bf16);
    let singles = avx512.then_some(Level::Avx512);
    // AMD's cores multiply bf16 pairs at twice the rate of f32 values, and Intel's at half of it. The vendor's name
    // begins in `ebx`, and Intel's is "GenuineIntel".
    let is_intel = std::arch::x86_64::__cpuid(0).ebx.to_le_bytes() == *b"Genu";
    let vectors = if is_intel { [singles, pairs] } else { [pairs, singles] };
    [amx].into_iter().chain(vectors).chain([avx2.then_some(Level::Avx2)]).flatten().collect()
}

#[cfg(target_arch = "aarch64")]
fn vector_levels() -> Vec<Level> {
    let pairs = std::arch::is_aarch64_feature_detected!("bf16").then_some(Level::NeonBf16);
    let singles = Some(Level::Neon);
    // Arm's own cores multiply pairs at twice the rate of f32 values. Apple's are not known to.
    let levels = if cfg!(target_vendor = "apple") { [singles, pairs] } else { [pairs, singles] };
    levels.into_iter().flatten().collect()
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
fn vector_levels() -> Vec<Level> {
    Vec::new()
}

impl Isa {
    #[cfg(all(test, target_arch = "x86_64"))]
    pub(crate) const AMX_STAND_IN: Self = Self(Level::AmxStandIn);

    /// Best first. The portable one is always there.
    pub fn available() -> Vec<Self> {
        vector_levels().into_iter().chain([Level::Portable]).map(Self).collect()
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
            Level::Amx => "amx",
            #[cfg(all(test, target_arch = "x86_64"))]
            Level::AmxStandIn => "the stand-in for amx",
            #[cfg(target_arch = "x86_64")]
            Level::Avx512Bf16 => "avx512bf16",
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => "avx512",
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => "avx2",
            #[cfg(target_arch = "aarch64")]
            Level::NeonBf16 => "neonbf16",
            #[cfg(target_arch = "aarch64")]
            Level::Neon => "neon",
            Level::Portable => "portable",
        }
    }

    /// Whether the tests usually run its kernels only by emulation.
    pub(crate) fn is_tested_by_emulation(self) -> bool {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Level::Amx => true,
            #[cfg(target_arch = "aarch64")]
            Level::NeonBf16 | Level::Neon => true,
            _ => false,
        }
    }

    /// The error for kernels that have computed something wrong.
    pub(crate) fn is_wrong(self, fault: impl std::fmt::Display) -> Error {
        let next = Self::available().into_iter().skip_while(|&isa| isa != self).nth(1);
        Error::Device(format!(
            "the {} kernels compute wrongly on this processor: {fault}. Set {OVERRIDE}={} to do without them",
            self.name(),
            next.unwrap_or(Self(Level::Portable)).name()
        ))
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
                Level::Amx | Level::Avx512Bf16 | Level::Avx512 => return unsafe { avx512(work) },
                // SAFETY: as above.
                Level::Avx2 => return unsafe { avx2(work) },
                _ => {}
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
