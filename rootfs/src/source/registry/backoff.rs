//! When to repeat a request that failed: exponential backoff with jitter, and Retry-After.

use std::time::{Duration, SystemTime};

use reqwest::header::{DATE, HeaderMap, RETRY_AFTER};
use ring::rand::SystemRandom;

/// Even requests that fail slowly, as a timeout does, get this many attempts.
const FEW_ATTEMPTS: u32 = 4;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(8);
/// Clients that were all told one time must not all come back at once.
const SPREAD: Duration = Duration::from_secs(1);

/// Whether another attempt may help.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Retry {
    Never,
    /// It is most likely lasting, so a few quick attempts will do.
    Briefly,
    /// It is likely to pass, though not before this time is over.
    After(Duration),
}

impl Retry {
    /// What the answer with these headers asks for.
    pub fn from_headers(headers: &HeaderMap, now: SystemTime) -> Self {
        let text = |name| headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default().trim();
        let asked = text(RETRY_AFTER);
        if !asked.is_empty() && asked.bytes().all(|byte| byte.is_ascii_digit()) {
            return Self::After(Duration::from_secs(asked.parse().unwrap_or(u32::MAX).into()));
        }
        // The server's clock may differ from ours.
        let now = httpdate::parse_http_date(text(DATE)).unwrap_or(now);
        let wait = httpdate::parse_http_date(asked).ok().and_then(|then| then.duration_since(now).ok());
        Self::After(wait.unwrap_or_default())
    }
}

/// The schedule of one request. With a budget of zero it is never repeated.
pub struct Backoff {
    budget: Duration,
    failures: u32,
}

impl Backoff {
    pub fn new(budget: Duration) -> Self {
        Self { budget, failures: 0 }
    }

    /// The pause after a further failure, or none to give up. `elapsed` counts from the first failure, and `jitter`
    /// lies between 0 and 1.
    pub fn next(&mut self, retry: Retry, elapsed: Duration, jitter: f64) -> Option<Duration> {
        let step = (FIRST_PAUSE * (1 << self.failures.min(16))).min(LONGEST_PAUSE).mul_f64((1.0 + jitter) / 2.0);
        self.failures += 1;
        let (left, has_had_a_few) = (self.budget.saturating_sub(elapsed), self.failures >= FEW_ATTEMPTS);
        match retry {
            _ if self.budget.is_zero() || left.is_zero() && has_had_a_few => None,
            Retry::Never => None,
            Retry::Briefly if has_had_a_few => None,
            Retry::Briefly | Retry::After(Duration::ZERO) => Some(step.min(left)),
            Retry::After(asked) if asked > left => None,
            Retry::After(asked) => Some(step.max(asked + SPREAD.mul_f64(jitter)).min(left)),
        }
    }
}

/// A random number between 0 and 1.
pub fn jitter() -> f64 {
    let bytes = ring::rand::generate(&SystemRandom::new()).map_or([0; 4], |random| random.expose());
    f64::from(u32::from_ne_bytes(bytes)) / f64::from(u32::MAX)
}

/// Says when a server that asked for `wait` wants the next request.
pub fn come_back(wait: Duration, now: SystemTime) -> String {
    match wait.as_secs() + u64::from(wait.subsec_nanos() > 0) {
        seconds @ ..86_400 => format!("in {seconds} s, at {}", httpdate::fmt_http_date(now + wait)),
        seconds => format!("in {} hours", seconds.div_ceil(3600)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MINUTE: Duration = Duration::from_secs(60);

    /// The pauses in milliseconds, if each attempt takes `attempt`.
    fn schedule(retry: Retry, attempt: Duration, jitter: f64) -> Vec<u128> {
        let (mut backoff, mut elapsed, mut pauses) = (Backoff::new(MINUTE), Duration::ZERO, Vec::new());
        while let Some(pause) = backoff.next(retry, elapsed, jitter) {
            elapsed += pause + attempt;
            pauses.push(pause.as_millis());
        }
        pauses
    }

    #[test]
    fn pauses_double_vary_and_add_up_to_the_budget() {
        let [short, long] = [0.0, 1.0].map(|jitter| schedule(Retry::After(Duration::ZERO), Duration::ZERO, jitter));
        assert_eq!(short[..7], [125, 250, 500, 1000, 2000, 4000, 4000]);
        assert_eq!(long[..7], [250, 500, 1000, 2000, 4000, 8000, 8000]);
        assert_eq!([short, long].map(|pauses| pauses.iter().sum::<u128>()), [60_000; 2]);
        let draws = [(); 8].map(|()| jitter());
        assert!(draws.iter().all(|it| (0.0..=1.0).contains(it)) && draws.iter().any(|it| *it != draws[0]));
    }

    #[test]
    fn lasting_and_slow_failures_get_few_attempts() {
        assert_eq!(schedule(Retry::Never, Duration::ZERO, 1.0), [0; 0]);
        assert_eq!(schedule(Retry::Briefly, Duration::ZERO, 1.0), [250, 500, 1000]);
        assert_eq!(schedule(Retry::After(Duration::ZERO), 5 * MINUTE, 1.0).len(), 3);
        assert_eq!(Backoff::new(Duration::ZERO).next(Retry::After(Duration::ZERO), Duration::ZERO, 1.0), None);
    }

    #[test]
    fn no_request_comes_before_the_time_that_was_asked_for() {
        let asked = |seconds| schedule(Retry::After(Duration::from_secs(seconds)), Duration::ZERO, 0.5);
        assert_eq!([asked(25), asked(60), asked(61)], [vec![25_500, 25_500], vec![60_000], vec![]]);
    }

    #[test]
    fn retry_after_is_seconds_or_a_date_by_the_servers_clock() {
        let now = httpdate::parse_http_date("Sun, 06 Nov 1994 08:49:30 GMT").unwrap();
        for (asked, date, seconds) in [
            ("7", "", 7),
            ("Sun, 06 Nov 1994 08:49:37 GMT", "", 7),
            ("Sunday, 06-Nov-94 08:49:37 GMT", "", 7),
            ("Sun Nov  6 08:49:37 1994", "", 7),
            ("Sun, 06 Nov 1994 11:00:07 GMT", "Sun, 06 Nov 1994 11:00:00 GMT", 7),
            ("Sun, 06 Nov 1994 08:00:00 GMT", "", 0),
            ("-1", "", 0),
            ("soon", "", 0),
            ("99999999999999999999999", "", u32::MAX.into()),
        ] {
            let headers = HeaderMap::from_iter([(RETRY_AFTER, asked.parse().unwrap()), (DATE, date.parse().unwrap())]);
            assert_eq!(Retry::from_headers(&headers, now), Retry::After(Duration::from_secs(seconds)), "{asked}");
        }
        assert_eq!(come_back(2 * MINUTE, now), "in 120 s, at Sun, 06 Nov 1994 08:51:30 GMT");
    }
}
