//! The result of one run.

use serde::{Deserialize, Serialize};

/// A figure that the program does not report is `None`, and is omitted from the JSON.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    /// For a latency row, this counts round trips.
    pub messages_per_s: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub p50_us: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub p99_us: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub p999_us: Option<f64>,
    /// Only from programs that report no median.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mean_us: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpu_s_per_gb: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bytes_per_qp: Option<f64>,
    /// The rate of the traffic beside the row's own: a TCP flow, or bulk QPs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rival_gb_per_s: Option<f64>,
    /// The data packets that were sent again, for each one that an emulated link dropped.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resent_per_lost: Option<f64>,
}

impl Sample {
    pub fn of_rate(messages_per_s: f64) -> Self {
        Self { messages_per_s, ..Self::default() }
    }

    /// Combines the samples of clients that ran at once: their rates add up, and the worst latency counts.
    pub fn beside(self, other: Self) -> Self {
        let worst = |a: Option<f64>, b| Some(a?.max(b?));
        Self {
            messages_per_s: self.messages_per_s + other.messages_per_s,
            p50_us: worst(self.p50_us, other.p50_us),
            p99_us: worst(self.p99_us, other.p99_us),
            p999_us: worst(self.p999_us, other.p999_us),
            ..self
        }
    }

    /// The median of each figure.
    pub fn median(samples: &[Self]) -> Option<Self> {
        let of = |figure: fn(&Self) -> Option<f64>| median(samples.iter().filter_map(figure).collect());
        Some(Self {
            messages_per_s: of(|sample| Some(sample.messages_per_s))?,
            p50_us: of(|sample| sample.p50_us),
            p99_us: of(|sample| sample.p99_us),
            p999_us: of(|sample| sample.p999_us),
            mean_us: of(|sample| sample.mean_us),
            cpu_s_per_gb: of(|sample| sample.cpu_s_per_gb),
            bytes_per_qp: of(|sample| sample.bytes_per_qp),
            rival_gb_per_s: of(|sample| sample.rival_gb_per_s),
            resent_per_lost: of(|sample| sample.resent_per_lost),
        })
    }

    /// The median, or else the mean.
    pub fn latency_us(self) -> Option<f64> {
        self.p50_us.or(self.mean_us)
    }

    pub fn gigabytes_per_s(self, size: u32) -> f64 {
        self.messages_per_s * f64::from(size) / 1e9
    }
}

pub fn median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    let last = values.len().checked_sub(1)?;
    Some(values[last / 2].midpoint(values[last.div_ceil(2)]))
}

/// Returns the nearest-rank percentile of sorted values. `share` is between 0 and 1.
pub fn percentile(sorted: &[f64], share: f64) -> Option<f64> {
    sorted.get(((share * sorted.len() as f64).ceil() as usize).checked_sub(1)?).copied()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_median_of_an_even_number_is_between_the_middle_two() {
        assert_eq!(median(vec![9.0, 1.0, 2.0]), Some(2.0));
        assert_eq!(median(vec![9.0, 1.0, 2.0, 4.0]), Some(3.0));
        assert_eq!(median(vec![]), None);
    }

    #[test]
    fn a_high_percentile_of_few_values_is_the_largest() {
        let values = Vec::from_iter((1..=200).map(f64::from));
        assert_eq!(
            [0.5, 0.99, 0.999].map(|share| percentile(&values, share)),
            [100.0, 198.0, 200.0].map(Some)
        );
        assert_eq!(percentile(&[], 0.99), None);
    }
}
