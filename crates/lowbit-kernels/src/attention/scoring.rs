//! How the product of a query and a key becomes a score.
//!
//! Kernels keep scores in the products' units, and scale only their differences. So the cap is
//! applied in those units too.

use crate::host::math::exp_nonpositive;

/// Below this, 1 − e⁻²ˣ would lose digits, and tanh is four terms of Lambert's continued fraction.
const SMALL: f32 = 0.5;

/// What becomes of q · k before ALiBi, the masks and softmax.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Scoring {
    /// Multiplies it. It must be positive.
    pub scale: f32,
    /// A scaled score then becomes cap · tanh(score / cap). It must be positive.
    pub cap: Option<f32>,
}

impl Scoring {
    /// 1 / √`head_size`, and no cap.
    pub fn standard(head_size: usize) -> Self {
        Self { scale: (head_size as f32).sqrt().recip(), cap: None }
    }

    /// Whether the scale and the cap are positive and finite.
    pub fn is_valid(self) -> bool {
        [self.scale, self.limit().unwrap_or(1.0)].iter().all(|it| it.is_normal() && *it > 0.0)
    }

    /// The cap in the products' units.
    fn limit(self) -> Option<f32> {
        self.cap.map(|cap| cap / self.scale)
    }

    /// Caps `products` in place, if there is a cap.
    #[inline(always)]
    pub(crate) fn apply_cap(self, products: &mut [f32]) {
        if let Some(limit) = self.limit() {
            let inverse = limit.recip();
            for product in products {
                *product = limit * tanh(*product * inverse);
            }
        }
    }

    /// The cap's derivative at each of the `capped` products, if there is a cap.
    #[inline(always)]
    pub(crate) fn cap_derivatives(self, capped: &[f32], derivatives: &mut [f32]) {
        if let Some(inverse) = self.limit().map(f32::recip) {
            for (derivative, capped) in derivatives.iter_mut().zip(capped) {
                *derivative = 1.0 - (capped * inverse) * (capped * inverse);
            }
        }
    }
}

#[inline(always)]
fn tanh(x: f32) -> f32 {
    let (square, decay) = (x * x, exp_nonpositive(-2.0 * x.abs()));
    let (above, below) = if x.abs() < SMALL {
        (x * (105.0 + 10.0 * square), 105.0 + square * (45.0 + square))
    } else {
        ((1.0 - decay).copysign(x), 1.0 + decay)
    };
    above / below
}

#[cfg(feature = "cubecl")]
pub(crate) mod cube {
    use super::{SMALL, Scoring};
    use crate::cube::*;
    use crate::special::{exp, reciprocal};

    /// The cap of a [`Scoring`] in a kernel, which is compiled without it where there is none.
    #[derive(CubeLaunch, CubeType)]
    pub struct Cap {
        limit: f32,
        inverse: f32,
        #[cube(comptime)]
        pub active: bool,
    }

    pub fn cap(scoring: Scoring) -> CapLaunch {
        let limit = scoring.limit().unwrap_or(1.0);
        CapLaunch::new(limit, limit.recip(), scoring.cap.is_some())
    }

    #[cube]
    impl Cap {
        pub fn apply(&self, product: f32) -> f32 {
            if comptime![self.active] { self.limit * tanh(product * self.inverse) } else { product }
        }

        /// `value` times the cap's derivative where it gave `capped`. Beyond the cap, that is 0.
        pub fn chain(&self, value: f32, capped: f32) -> f32 {
            if comptime![self.active] {
                let share = capped * self.inverse;
                value * max(1.0f32 - share * share, 0.0f32)
            } else {
                value
            }
        }
    }

    #[cube]
    fn tanh(x: f32) -> f32 {
        let (square, decay) = (x * x, exp(f32::abs(x) * -2.0f32));
        let is_small = f32::abs(x) < SMALL;
        let far = select(x < 0.0f32, decay - 1.0f32, 1.0f32 - decay);
        let above = select(is_small, x * (square * 10.0f32 + 105.0f32), far);
        above * reciprocal(select(is_small, square * (square + 45.0f32) + 105.0f32, decay + 1.0f32))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tanh_is_within_four_ulp() {
        for step in -200_000..=200_000 {
            let x = step as f32 * 5e-5;
            let exact = f64::from(x).tanh() as f32;
            assert!(tanh(x).to_bits().abs_diff(exact.to_bits()) <= 4, "at {x}");
        }
        assert!(tanh(f32::NAN).is_nan());
        assert_eq!([f32::MIN, f32::INFINITY].map(tanh), [-1.0, 1.0]);
    }
}
