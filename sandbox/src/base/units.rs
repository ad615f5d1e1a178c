//! Sizes and durations, in their usual spellings.

use std::time::Duration;

/// `512M`, `512MB`, `512MiB`, `1.5g`. All units are powers of 1024, and a bare number is bytes.
pub fn size(text: &str) -> Result<u64, String> {
    let unit = |name: &str| {
        let powers = [
            ["", "b", "b", "b"],
            ["k", "kb", "ki", "kib"],
            ["m", "mb", "mi", "mib"],
            ["g", "gb", "gi", "gib"],
            ["t", "tb", "ti", "tib"],
        ];
        powers.iter().position(|names| names.contains(&name)).map(|power| 1 << (10 * power))
    };
    match quantity(&text.to_ascii_lowercase(), unit) {
        Some((bytes, "")) => Ok(bytes),
        _ => Err("write a size such as 512M or 2G".into()),
    }
}

/// `500ms`, `1.5s`, `10m`, `1h30m`. A bare number is seconds.
pub fn duration(text: &str) -> Result<Duration, String> {
    const SECOND: u64 = 1_000_000;
    let unit = |name: &str| match name {
        "ms" => Some(1000),
        "" | "s" | "sec" | "secs" => Some(SECOND),
        "m" | "min" | "mins" => Some(60 * SECOND),
        "h" | "hr" => Some(3600 * SECOND),
        "d" => Some(86_400 * SECOND),
        _ => None,
    };
    let sum = |mut rest: &str| {
        let mut total: u64 = 0;
        while !rest.is_empty() {
            let (micros, after) = quantity(rest, unit)?;
            (total, rest) = (total.checked_add(micros)?, after);
        }
        (total > 0).then(|| Duration::from_micros(total))
    };
    sum(&text.to_ascii_lowercase()).ok_or_else(|| "write a time above zero, such as 30, 1.5s or 10m".into())
}

/// The first number in `text` times its `unit`, and the text after them.
fn quantity(text: &str, unit: impl Fn(&str) -> Option<u64>) -> Option<(u64, &str)> {
    let (number, rest) = split_while(text.trim_start(), |character| character.is_ascii_digit() || character == '.');
    let (name, rest) = split_while(rest.trim_start(), |character| character.is_ascii_alphabetic());
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    let scale = 10u128.checked_pow(fraction.len().try_into().ok()?)?;
    Some(((digits.checked_mul(unit(name)?.into())? / scale).try_into().ok()?, rest.trim_start()))
}

fn split_while(text: &str, belongs: impl Fn(char) -> bool) -> (&str, &str) {
    text.split_at(text.find(|character| !belongs(character)).unwrap_or(text.len()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_the_usual_spellings() {
        for text in ["512M", "512m", "512MB", "512MiB", "512Mi", "512 MiB", "0.5g", ".5G", "524288k", "536870912"] {
            assert_eq!(size(text), Ok(512 << 20), "{text}");
        }
    }

    #[test]
    fn durations_take_the_usual_spellings() {
        for text in ["90", "90s", "1.5m", "1m30s", "1 min 30 sec", "90000ms", "0.025h"] {
            assert_eq!(duration(text), Ok(Duration::from_secs(90)), "{text}");
        }
    }

    #[test]
    fn nonsense_and_overflow_are_refused() {
        for text in ["", ".", "M", "-1", "1.2.3", "1x", "1e3", "NaN", "99999999999999999999999d", "1G1"] {
            assert!(size(text).is_err() && duration(text).is_err(), "{text}");
        }
        assert!(size("99999999T").is_err());
        assert!(duration("0").is_err());
    }
}
