//! Matches wildcards without backtracking, so a match takes at most the pattern's length times the text's.

pub enum Token {
    Literal(char),
    /// Any one character.
    Any,
    /// One character that is in one of these inclusive ranges, or in none of them.
    Class {
        is_negated: bool,
        ranges: Vec<(char, char)>,
    },
    /// Any text without a slash.
    Name,
    /// Any text.
    Text,
    /// Nothing, or any text that ends in a slash. `InFolders` must follow it.
    Folders,
    InFolders,
}

/// A match in progress, which is fed one character at a time.
pub struct Matcher<'a> {
    tokens: &'a [Token],
    /// The tokens that could take the next character, in ascending order.
    states: Vec<usize>,
    previous: Vec<usize>,
}

impl<'a> Matcher<'a> {
    pub fn new(tokens: &'a [Token]) -> Self {
        let mut matcher = Self { tokens, states: Vec::new(), previous: Vec::new() };
        matcher.enter(0);
        matcher
    }

    /// Whether the pattern matches all that was fed.
    pub fn is_match(&self) -> bool {
        self.states.last() == Some(&self.tokens.len())
    }

    /// Whether more text could give a match.
    pub fn can_continue(&self) -> bool {
        self.states.first().is_some_and(|&state| state < self.tokens.len())
    }

    pub fn feed(&mut self, character: char) {
        std::mem::swap(&mut self.states, &mut self.previous);
        self.states.clear();
        for index in 0..self.previous.len() {
            let state = self.previous[index];
            match self.tokens.get(state) {
                Some(Token::Literal(literal)) if *literal == character => self.enter(state + 1),
                Some(Token::Any) => self.enter(state + 1),
                Some(Token::Class { is_negated, ranges })
                    if ranges.iter().any(|&(low, high)| (low..=high).contains(&character)) != *is_negated =>
                {
                    self.enter(state + 1);
                }
                Some(Token::Name) if character != '/' => self.enter(state),
                Some(Token::Text) => self.enter(state),
                Some(Token::InFolders) => {
                    self.enter(state);
                    if character == '/' {
                        self.enter(state + 1);
                    }
                }
                _ => {}
            }
        }
    }

    /// Adds `state`, and those after it that can be reached without a character.
    fn enter(&mut self, mut state: usize) {
        // States are entered in ascending order and in unbroken runs, so this one is there already.
        if self.states.last().is_some_and(|&last| state <= last) {
            return;
        }
        loop {
            self.states.push(state);
            match self.tokens.get(state) {
                Some(Token::Name | Token::Text) => state += 1,
                Some(Token::Folders) => {
                    self.states.push(state + 1);
                    state += 2;
                }
                _ => return,
            }
        }
    }
}
