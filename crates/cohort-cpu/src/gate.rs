//! One row of `f(gate) * x`, and its backward. Call them through `vectorised!`.

use cohort_ops::Nonlinearity;

use crate::math::{self, sigmoid};

/// GELU's `(1 + tanh(y)) / 2` is `sigmoid(2y)`, and `2y` is `GELU_LINEAR * x + GELU_CUBIC * x³`.
const GELU_LINEAR: f32 = 1.595_769;
const GELU_CUBIC: f32 = GELU_LINEAR * 0.044_715;

/// Compiles `$work` once for each nonlinearity, with `$f` a constant, so that its loops have no branch.
macro_rules! specialised {
    ($f:ident, $work:expr) => {
        specialised!($f, $work, Identity Sigmoid Silu Gelu)
    };
    ($f:ident, $work:expr, $($kind:ident)*) => {
        match $f {
            $(Nonlinearity::$kind => {
                let $f = Nonlinearity::$kind;
                $work
            })*
        }
    };
}

#[inline(always)]
fn gelu_share(x: f32) -> f32 {
    sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x * x))
}

#[inline(always)]
pub fn activate(f: Nonlinearity, x: f32) -> f32 {
    match f {
        Nonlinearity::Identity => x,
        Nonlinearity::Sigmoid => sigmoid(x),
        Nonlinearity::Silu => x * sigmoid(x),
        Nonlinearity::Gelu => x * gelu_share(x),
    }
}

/// The gradient by `x`, given that by `f(x)`.
#[inline(always)]
pub fn activate_backward(f: Nonlinearity, x: f32, d_out: f32) -> f32 {
    match f {
        Nonlinearity::Identity => d_out,
        Nonlinearity::Sigmoid => d_out * sigmoid(x) * (1.0 - sigmoid(x)),
        Nonlinearity::Silu => d_out * sigmoid(x) * (1.0 + x * (1.0 - sigmoid(x))),
        Nonlinearity::Gelu => {
            let inner_slope = GELU_LINEAR + 3.0 * GELU_CUBIC * x * x;
            d_out * gelu_share(x) * (1.0 + x * (1.0 - gelu_share(x)) * inner_slope)
        }
    }
}

#[inline(always)]
pub fn forward(f: Nonlinearity, gates: &[f32], x: &[f32], out: &mut [f32]) {
    if let &[gate] = gates {
        return math::scale(x, activate(f, gate), out);
    }
    specialised!(f, {
        for ((out, &gate), x) in out.iter_mut().zip(gates).zip(x) {
            *out = activate(f, gate) * x;
        }
    })
}

#[inline(always)]
pub fn backward(f: Nonlinearity, [gates, x, d_out]: [&[f32]; 3], d_gates: &mut [f32], d_x: &mut [f32]) {
    if let &[gate] = gates {
        d_gates[0] = activate_backward(f, gate, math::dot(d_out, x));
        return math::scale(d_out, activate(f, gate), d_x);
    }
    specialised!(f, {
        let inputs = gates.iter().zip(x).zip(d_out);
        for ((d_gate, d_x), ((&gate, x), d_out)) in d_gates.iter_mut().zip(d_x).zip(inputs) {
            *d_gate = activate_backward(f, gate, d_out * x);
            // Stored runs go on to the bit only with SiLU's factors in this order.
            *d_x = if f == Nonlinearity::Silu {
                d_out * gate * sigmoid(gate)
            } else {
                d_out * activate(f, gate)
            };
        }
    })
}
