//! Medians, and how far they can be trusted. Nothing here assumes a distribution.

use serde::Serialize;

/// Fewer samples give no interval. The range of five holds the true median 15 times out of 16.
pub const MIN_SAMPLES: usize = 5;

/// A confidence interval.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Interval {
    pub low: f64,
    pub high: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Met,
    WithinNoise,
    Missed,
}

impl Interval {
    /// The narrowest pair of samples, as far from each end, that holds the true median with 95% confidence.
    pub fn of_median(values: impl Iterator<Item = f64>) -> Option<Self> {
        let values = sorted(values);
        if values.len() < MIN_SAMPLES {
            return None;
        }
        let outside = samples_outside(values.len());
        Some(Self { low: values[outside], high: values[values.len() - 1 - outside] })
    }

    /// Holds the ratio of any two values of the two intervals. Nothing, if the divisor may be zero.
    pub fn divided_by(self, other: Self) -> Option<Self> {
        (other.low > 0.0).then(|| Self {
            low: f64::min(self.low / other.high, self.low / other.low),
            high: f64::max(self.high / other.low, self.high / other.high),
        })
    }

    pub fn judge(self, upper_bound: f64) -> Verdict {
        if self.high <= upper_bound {
            Verdict::Met
        } else if self.low <= upper_bound {
            Verdict::WithinNoise
        } else {
            Verdict::Missed
        }
    }
}

/// How many of `count` samples the interval leaves out at each end. The number of samples below the true median is
/// binomial, and each tail may have 2.5%.
fn samples_outside(count: usize) -> usize {
    // As a logarithm, since 2 to the power of -count is soon too small for a float.
    let mut log_chance = count as f64 * 0.5_f64.ln();
    let (mut tail, mut outside) = (log_chance.exp(), 0);
    loop {
        log_chance += ((count - outside) as f64 / (outside + 1) as f64).ln();
        tail += log_chance.exp();
        if tail > 0.025 {
            return outside;
        }
        outside += 1;
    }
}

/// By nearest rank, so it is always one of the `values`.
pub fn percentile(values: impl Iterator<Item = f64>, rank: usize) -> Option<f64> {
    let values = sorted(values);
    values.get((values.len() * rank).div_ceil(100).checked_sub(1)?).copied()
}

pub fn median(values: impl Iterator<Item = f64>) -> Option<f64> {
    percentile(values, 50)
}

fn sorted(values: impl Iterator<Item = f64>) -> Vec<f64> {
    let mut values: Vec<f64> = values.collect();
    values.sort_unstable_by(f64::total_cmp);
    values
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_samples_by_nearest_rank() {
        let of_twenty = |rank| percentile((1..=20).rev().map(f64::from), rank);
        assert_eq!([50, 90, 99].map(of_twenty), [Some(10.0), Some(18.0), Some(20.0)]);
        assert_eq!(median(std::iter::empty()), None);
    }

    #[test]
    fn intervals_have_the_ranks_of_the_sign_test() {
        for (count, low, high) in [(5, 1, 5), (8, 1, 8), (9, 2, 8), (20, 6, 15), (100, 40, 61), (10_000, 4902, 5099)] {
            let expected = Interval { low: low.into(), high: high.into() };
            assert_eq!(Interval::of_median((1..=count).rev().map(f64::from)), Some(expected));
        }
        assert_eq!(Interval::of_median((1..=4).map(f64::from)), None);
    }

    #[test]
    fn a_ratio_has_the_noise_of_both_sides() {
        let ours = Interval { low: 4.0, high: 6.0 };
        let ratio = ours.divided_by(Interval { low: 8.0, high: 10.0 }).unwrap();
        let verdicts = [0.75, 0.7, 0.4, 0.39].map(|limit| ratio.judge(limit));
        assert_eq!(verdicts, [Verdict::Met, Verdict::WithinNoise, Verdict::WithinNoise, Verdict::Missed]);
        assert_eq!(ours.divided_by(Interval { low: 0.0, high: 1.0 }), None);
    }
}
