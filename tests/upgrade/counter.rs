//! A process that counts, in its memory alone, how often it was asked. Only a guest that came back whole has it.

pub const START: &str = r#"mkfifo /tmp/question /tmp/answer
exec 3<>/tmp/question 4<>/tmp/answer
while read -r <&3; do echo $((++count)) >&4; done &>/dev/null &"#;

/// Prints the next number, from 1. If the counter has gone, it fails.
pub const ASK: &str = r#"exec 3<>/tmp/question 4<>/tmp/answer
echo >&3; read -r -t 60 count <&4; printf %s $count"#;
