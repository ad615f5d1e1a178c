//! The patterns of `${NAME#pattern}`, `${NAME%pattern}` and `${NAME/pattern/text}`.

use super::scope::Budget;
use crate::base::Result;
use crate::build::patterns::glob::{Matcher, Token};

/// It knows `*` and `?`. As in BuildKit, brackets are plain text.
pub struct Pattern<'a> {
    tokens: Vec<Token>,
    budget: &'a Budget,
}

impl<'a> Pattern<'a> {
    pub fn new(text: &str, budget: &'a Budget) -> Result<Self> {
        budget.spend(text.len() * size_of::<Token>())?;
        let mut tokens = Vec::new();
        let mut rest = text.chars();
        while let Some(character) = rest.next() {
            tokens.push(match character {
                '*' => Token::Text,
                '?' => Token::Any,
                '\\' => Token::Literal(rest.next().unwrap_or('\\')),
                _ => Token::Literal(character),
            });
        }
        Ok(Self { tokens, budget })
    }

    pub fn trim_start(self, value: &str, is_greedy: bool) -> Result<String> {
        let len = self.match_len(value.chars(), is_greedy)?.unwrap_or(0);
        Ok(value[len..].into())
    }

    pub fn trim_end(mut self, value: &str, is_greedy: bool) -> Result<String> {
        self.tokens.reverse();
        let len = self.match_len(value.chars().rev(), is_greedy)?.unwrap_or(0);
        Ok(value[..value.len() - len].into())
    }

    pub fn replace(self, value: &str, replacement: &str, replaces_all: bool) -> Result<String> {
        let mut result = String::new();
        let mut rest = value;
        while let Some(first) = rest.chars().next() {
            let Some(len @ 1..) = self.match_len(rest.chars(), true)? else {
                result.push(first);
                rest = &rest[first.len_utf8()..];
                continue;
            };
            self.budget.spend(replacement.len())?;
            result += replacement;
            rest = &rest[len..];
            if !replaces_all {
                break;
            }
        }
        Ok(result + rest)
    }

    /// The bytes in the shortest or longest match at the start of `text`.
    fn match_len(&self, mut text: impl Iterator<Item = char>, is_greedy: bool) -> Result<Option<usize>> {
        let mut matcher = Matcher::new(&self.tokens);
        let mut found = matcher.is_match().then_some(0);
        let mut len = 0;
        while (is_greedy || found.is_none())
            && matcher.can_continue()
            && let Some(character) = text.next()
        {
            self.budget.spend(self.tokens.len())?;
            matcher.feed(character);
            len += character.len_utf8();
            if matcher.is_match() {
                found = Some(len);
            }
        }
        Ok(found)
    }
}
