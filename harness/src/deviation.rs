//! How far computed numbers lie from expected ones.

/// A measured error, or a bound on one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Deviation {
    /// The largest absolute difference.
    pub max_abs: f64,
    /// `‖actual − expected‖ / ‖expected‖`.
    pub relative_l2: f64,
}

impl Deviation {
    /// What a model computed in f32 must meet. A wrong epsilon or GELU lands well outside it.
    pub const F32_TOLERANCE: Self = Self { max_abs: 2e-4, relative_l2: 2e-5 };

    /// Measures two slices of one length. A NaN in either gives a result that is within no bound.
    #[track_caller]
    pub fn between(actual: &[impl Copy + Into<f64>], expected: &[impl Copy + Into<f64>]) -> Self {
        assert_eq!(actual.len(), expected.len(), "the lengths differ");
        let (mut max_abs, mut error_squares, mut expected_squares) = (0f64, 0.0, 0.0);
        for (&actual, &expected) in actual.iter().zip(expected) {
            let error = actual.into() - expected.into();
            max_abs = std::cmp::max_by(max_abs, error.abs(), f64::total_cmp);
            error_squares += error * error;
            expected_squares += expected.into().powi(2);
        }
        let relative_l2 = if error_squares == 0.0 { 0.0 } else { (error_squares / expected_squares).sqrt() };
        Self { max_abs, relative_l2 }
    }

    /// Whether both measures are at most those of `bound`.
    pub fn is_within(self, bound: Self) -> bool {
        self.max_abs <= bound.max_abs && self.relative_l2 <= bound.relative_l2
    }

    /// Panics, naming `what`, unless both measures are within `bound`. Prints them for `--nocapture`.
    #[track_caller]
    pub fn assert_within(self, bound: Self, what: &str) {
        println!("{what}: {:.1e} absolute, {:.1e} relative", self.max_abs, self.relative_l2);
        assert!(self.is_within(bound), "{what}: {self:?} exceeds {bound:?}");
    }
}
