//! One number: exact while it is rational, a complex float otherwise. `None` is undefined or too large.
//!
//! Elementary functions come from `libm`, whose results do not depend on the platform.

use num_bigint::BigInt;
use num_complex::Complex64;
use num_rational::BigRational;
use num_traits::{One, Signed, ToPrimitive, Zero};

const MOST_BITS: u64 = 16_384;
const LARGEST_FACTORIAL: u32 = 1000;
const HIGHEST_EXACT_ROOT: u32 = 64;
/// Relative difference below which two floats are one number.
const TOLERANCE: f64 = 1e-12;
/// A float can stand for a rational with a numerator this small; a longer one only approximates it.
const SIMPLE_BITS: u64 = 30;

#[derive(Clone, Debug)]
pub enum Scalar {
    Exact(BigRational),
    Float(Complex64),
}

use Scalar::{Exact, Float};

impl Scalar {
    pub fn ratio(numerator: impl Into<BigInt>, denominator: impl Into<BigInt>) -> Self {
        Exact(BigRational::new(numerator.into(), denominator.into()))
    }

    pub fn integer(value: impl Into<BigInt>) -> Self {
        Exact(BigRational::from_integer(value.into()))
    }

    pub fn float(value: impl Into<Complex64>) -> Option<Self> {
        let value = value.into();
        value.is_finite().then_some(Float(value))
    }

    pub fn bits(&self) -> u64 {
        match self {
            Exact(x) => x.numer().bits() + x.denom().bits(),
            Float(_) => 0,
        }
    }

    pub fn is_zero(&self) -> bool {
        match self {
            Exact(x) => x.is_zero(),
            Float(z) => z.is_zero(),
        }
    }

    pub fn is_integer(&self) -> bool {
        matches!(self, Exact(x) if x.is_integer())
    }

    fn complex(&self) -> Option<Complex64> {
        match self {
            Exact(x) => x.to_f64().filter(|near| near.is_normal() || x.is_zero()).map(Complex64::from),
            Float(z) => Some(*z),
        }
    }

    pub fn real(&self) -> Option<f64> {
        self.complex().filter(|z| z.im.abs() <= TOLERANCE * z.re.abs()).map(|z| z.re)
    }

    fn natural(&self) -> Option<u32> {
        match self {
            Exact(x) if x.is_integer() => x.numer().to_u32(),
            _ => None,
        }
    }

    pub fn equals(&self, other: &Self) -> bool {
        match (self, other) {
            (Exact(a), Exact(b)) => a.numer() == b.numer() && a.denom() == b.denom(),
            (Exact(x), Float(_)) | (Float(_), Exact(x)) if x.numer().bits() > SIMPLE_BITS => false,
            _ => self.complex().zip(other.complex()).is_some_and(|(a, b)| close(a, b)),
        }
    }

    pub fn negate(&self) -> Self {
        match self {
            Exact(x) => Exact(-x),
            Float(z) => Float(-z),
        }
    }

    pub fn add(&self, other: &Self) -> Option<Self> {
        if let (Exact(a), Exact(b)) = (self, other) {
            return Some(Exact(a + b));
        }
        let a = self.complex()?;
        let b = other.complex()?;
        if close(a, -b) {
            return Some(Self::integer(0));
        }
        // A term lost in rounding would make different sums look equal.
        let lost = |small: Complex64, large| !small.is_zero() && close(large, large + small / 100.0);
        if lost(a, b) || lost(b, a) { None } else { Self::float(a + b) }
    }

    pub fn subtract(&self, other: &Self) -> Option<Self> {
        self.add(&other.negate())
    }

    pub fn multiply(&self, other: &Self) -> Option<Self> {
        match (self, other) {
            (Exact(a), Exact(b)) => Some(Exact(a * b)),
            _ if self.is_zero() || other.is_zero() => Some(Self::integer(0)),
            _ => nonzero(self.complex()? * other.complex()?),
        }
    }

    pub fn divide(&self, other: &Self) -> Option<Self> {
        self.multiply(&other.reciprocal()?)
    }

    fn reciprocal(&self) -> Option<Self> {
        match self {
            Exact(x) => (!x.is_zero()).then(|| Exact(x.recip())),
            Float(z) => nonzero(z.inv()),
        }
    }

    pub fn power(&self, exponent: &Self) -> Option<Self> {
        if self.is_zero() {
            return (exponent.real()? > 0.0).then(|| Self::integer(0));
        }
        if let Exact(exponent) = exponent
            && let Some(index) = exponent.denom().to_u32().filter(|&index| index <= HIGHEST_EXACT_ROOT)
        {
            return self.root(index)?.integer_power(exponent.numer().to_i32()?);
        }
        self.principal_power(exponent.complex()?)
    }

    fn integer_power(&self, exponent: i32) -> Option<Self> {
        match self {
            Exact(x) => {
                let bits = (self.bits() - 2) * u64::from(exponent.unsigned_abs());
                (bits <= MOST_BITS).then(|| Exact(x.pow(exponent)))
            }
            Float(z) => nonzero(z.powi(exponent)),
        }
    }

    /// An odd root of a negative number is real, as in school.
    fn root(&self, index: u32) -> Option<Self> {
        if index == 1 {
            return Some(self.clone());
        }
        if index % 2 == 1 && self.real().is_some_and(|x| x < 0.0) {
            return Some(self.negate().root(index)?.negate());
        }
        let whole_root = |n: &BigInt| Some(n.nth_root(index)).filter(|root| root.pow(index) == *n);
        if let Exact(x) = self
            && x.is_positive()
            && let Some((numerator, denominator)) = whole_root(x.numer()).zip(whole_root(x.denom()))
        {
            return Some(Self::ratio(numerator, denominator));
        }
        self.principal_power((1.0 / f64::from(index)).into())
    }

    fn principal_power(&self, exponent: Complex64) -> Option<Self> {
        let base = self.complex()?;
        // Adding zero turns -0.0 into 0.0, which keeps negative reals on one side of the branch cut.
        let angle = libm::atan2(base.im + 0.0, base.re);
        let log = exponent * Complex64::new(libm::log(libm::hypot(base.re, base.im)), angle);
        nonzero(Complex64::new(libm::cos(log.im), libm::sin(log.im)) * libm::exp(log.re))
    }

    pub fn absolute(&self) -> Option<Self> {
        match self {
            Exact(x) => Some(Exact(x.abs())),
            Float(z) => Self::float(libm::hypot(z.re, z.im)),
        }
    }

    pub fn factorial(&self) -> Option<Self> {
        let n = self.natural().filter(|&n| n <= LARGEST_FACTORIAL)?;
        Some(Self::integer((1..=n).product::<BigInt>()))
    }

    pub fn choose(&self, count: &Self) -> Option<Self> {
        let n = self.natural()?;
        let k = count.natural()?;
        let k = k.min(n.checked_sub(k)?);
        (k <= LARGEST_FACTORIAL / 2)
            .then(|| Self::integer((0..k).fold(BigInt::one(), |ways, i| ways * (n - i) / (i + 1))))
    }

    /// A real function. A result that is only the rounding of its argument, as in sin π, is zero.
    pub fn apply(&self, function: fn(f64) -> f64) -> Option<Self> {
        let x = self.real()?;
        let y = function(x);
        Self::float(if y.abs() < f64::EPSILON * 4.0 * x.abs().min(100.0) { 0.0 } else { y })
    }
}

fn close(a: Complex64, b: Complex64) -> bool {
    let size = |z: Complex64| z.re.abs().max(z.im.abs());
    size(a - b) <= TOLERANCE * size(a).max(size(b))
}

/// For a result that can only be zero by underflow.
fn nonzero(z: Complex64) -> Option<Scalar> {
    z.l1_norm().is_normal().then_some(Float(z))
}
