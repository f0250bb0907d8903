//! Takes an answer apart from the outside in: lists, relations, unions, brackets, then quantities.

use std::collections::BTreeSet;

use super::DEEPEST;
use super::answer::{Answer, ROUND};
use super::expression::evaluate;
use super::quantity::Quantity;
use super::scalar::Scalar;
use super::token::Token::{self, Name, Symbol};
use super::token::{CLOSE_MATRIX, CLOSE_SET, NEXT_ROW, OPEN_MATRIX, OPEN_SET, spell};
use super::value::{Budget, Value};

type Tokens<'a> = &'a [Token<'a>];

/// `None` if the brackets are nested too deeply.
pub fn read(tokens: Tokens) -> Option<Answer> {
    depths(tokens).all(|depth| depth <= DEEPEST as isize).then(|| Reader::default().list(tokens))
}

/// How many brackets are open after each token.
fn depths(tokens: Tokens) -> impl Iterator<Item = isize> {
    tokens.iter().scan(0, |depth, token| {
        *depth += token.nesting();
        Some(*depth)
    })
}

/// The tokens that no bracket encloses.
fn outermost(tokens: Tokens) -> impl Iterator<Item = Token> {
    tokens.iter().zip(depths(tokens)).filter(|(_, depth)| *depth == 0).map(|(token, _)| *token)
}

/// Splits at the separators that no bracket encloses.
fn split<'a>(tokens: Tokens<'a>, separates: impl Fn(&Token) -> bool) -> Vec<Tokens<'a>> {
    let mut depth = 0;
    let at_separator = |token: &Token| {
        depth += token.nesting();
        depth == 0 && separates(token)
    };
    tokens.split(at_separator).collect()
}

fn split_on<'a>(tokens: Tokens<'a>, symbols: &[char]) -> Vec<Tokens<'a>> {
    split(tokens, |token| matches!(token, Symbol(symbol) if symbols.contains(symbol)))
}

/// The brackets and the inside, if one pair encloses everything.
fn enclosed(tokens: Tokens) -> Option<([char; 2], Tokens)> {
    let [Symbol(open), inside @ .., Symbol(close)] = tokens else { return None };
    (depths(tokens).position(|depth| depth <= 0) == Some(tokens.len() - 1))
        .then_some(([*open, *close], inside))
}

/// `x`, `AB`, `f(x)`, `(a, b)` or `\angle A`, but not `2x`, `x^2` or `x + y`.
fn is_name(tokens: Tokens) -> bool {
    let is_inverse = matches!(tokens, [_, Symbol('^'), Symbol('{'), Symbol('-'), ..]);
    let computes =
        |token| matches!(token, Symbol('+' | '-' | '*' | '/')) || (token == Symbol('^') && !is_inverse);
    tokens.first().is_some_and(|first| !first.is_digit())
        && tokens.iter().any(|token| matches!(token, Name(_) | Token::Word(_)))
        && !outermost(tokens).any(computes)
}

fn interval(lower: Option<(Answer, bool)>, upper: Option<(Answer, bool)>) -> Answer {
    let (low, low_strict) = lower.unwrap_or((Answer::Infinity { negative: true }, true));
    let (high, high_strict) = upper.unwrap_or((Answer::Infinity { negative: false }, true));
    let brackets = [if low_strict { '(' } else { '[' }, if high_strict { ')' } else { ']' }];
    Answer::Sequence { brackets, items: vec![low, high] }
}

/// What `x > 2` and `x < 3` have in common, if anything.
fn overlap(above: &Answer, below: &Answer) -> Option<Answer> {
    let (
        Answer::Sequence { brackets: [open, _], items: above },
        Answer::Sequence { brackets: [_, close], items: below },
    ) = (above, below)
    else {
        return None;
    };
    let ([low, Answer::Infinity { .. }], [Answer::Infinity { .. }, high]) = (&above[..], &below[..]) else {
        return None;
    };
    let position = |end: &Answer| end.value()?.constant()?.real();
    (position(low)? < position(high)?)
        .then(|| Answer::Sequence { brackets: [*open, *close], items: vec![low.clone(), high.clone()] })
}

/// An interval with single points taken out of it.
fn punctured(whole: Answer, points: Answer) -> Option<Answer> {
    let position = |end: &Answer| match end {
        Answer::Infinity { negative } => Some(if *negative { f64::NEG_INFINITY } else { f64::INFINITY }),
        _ => end.value()?.constant()?.real(),
    };
    let Answer::Sequence { brackets: [open, close], items } = whole else { return None };
    let [low, high] = <[Answer; 2]>::try_from(items).ok()?;
    let mut points = if let Answer::List(points) = points { points } else { vec![points] };
    points.sort_by(|a, b| position(a).unwrap_or(0.0).total_cmp(&position(b).unwrap_or(0.0)));
    let ends = [vec![low], points, vec![high]].concat();
    let piece = |(at, pair): (usize, &[Answer])| {
        let brackets = [if at == 0 { open } else { '(' }, if at + 2 == ends.len() { close } else { ')' }];
        (position(&pair[0])? < position(&pair[1])?)
            .then(|| Answer::Sequence { brackets, items: pair.to_vec() })
    };
    ends.windows(2).enumerate().map(piece).collect::<Option<_>>().map(Answer::Union)
}

/// The last side, or the exact value that it rounds. `None` if the numbers contradict each other.
fn result(sides: &[Tokens], mut items: Vec<Answer>) -> Option<Answer> {
    let last = items.pop()?;
    let Some(outcome) = last.number() else { return Some(last) };
    let comparable = |item: &Answer| item.number().is_some_and(|step| !step.is_in_other_terms(outcome));
    let Some(at) = items.iter().position(comparable) else { return Some(last) };
    let exact = items[at].number()?;
    if !items.iter().filter(|item| comparable(item)).filter_map(Answer::number).all(|step| step.equals(exact))
    {
        return None;
    }
    if exact.equals(outcome) {
        return Some(last);
    }
    let decimals = sides.last()?.iter().skip_while(|token| **token != Symbol('.')).skip(1);
    let last_place = libm::exp10(-(decimals.take_while(|token| token.is_digit()).count() as f64));
    let error = exact.value.constant()?.subtract(outcome.value.constant()?)?.real()?.abs();
    (error < last_place && !sides[at].contains(&Symbol('.'))).then(|| items.swap_remove(at))
}

#[derive(Default)]
struct Reader {
    budget: Budget,
}

impl Reader {
    fn list(&mut self, tokens: Tokens) -> Answer {
        let parts =
            split(tokens, |token| matches!(token, Symbol(',' | ';')) || token.is_word(&["and", "or"]));
        let mut items = Vec::new();
        for part in parts.into_iter().filter(|part| !part.is_empty()) {
            if part.contains(&Symbol('±')) && !part.contains(&Symbol(OPEN_SET)) && part[0] != Symbol('{') {
                items.extend([['+', '-'], ['-', '+']].map(|signs| self.with_signs(part, signs)));
            } else {
                items.push(self.item(part));
            }
        }
        let alternatives = outermost(tokens).any(|token| token.is_word(&["or"]));
        // "1/2 or 0.5" is one answer said twice.
        let restated = || items.windows(2).all(|pair| pair[0].accepts(&pair[1]) && pair[1].accepts(&pair[0]));
        if items.len() == 1 || (alternatives && !items.is_empty() && restated()) {
            items.swap_remove(0)
        } else if alternatives
            && outermost(tokens).any(|token| matches!(token, Symbol('<' | '>' | '≤' | '≥')))
        {
            Answer::Union(items)
        } else if let [a, b] = &items[..]
            && outermost(tokens).any(|token| token.is_word(&["and"]))
            && outermost(tokens)
                .filter(|token| matches!(token, Name(_)))
                .map(|name| spell(&[name]))
                .collect::<BTreeSet<_>>()
                .len()
                == 1
            && let Some(both) = overlap(a, b).or_else(|| overlap(b, a))
        {
            both
        } else {
            Answer::List(items)
        }
    }

    fn with_signs(&mut self, tokens: Tokens, [plus, minus]: [char; 2]) -> Answer {
        let choose = |token: &Token<'_>| match *token {
            Symbol('±') => Some(Symbol(plus)),
            Symbol('∓') => Some(Symbol(minus)),
            _ => None,
        };
        self.item(&tokens.iter().map(|token| choose(token).unwrap_or(*token)).collect::<Vec<_>>())
    }

    fn items(&mut self, parts: &[Tokens]) -> Vec<Answer> {
        parts.iter().map(|part| self.item(part)).collect()
    }

    fn item(&mut self, tokens: Tokens) -> Answer {
        self.mathematics(tokens).unwrap_or_else(|| Answer::Text(spell(tokens)))
    }

    fn mathematics(&mut self, tokens: Tokens) -> Option<Answer> {
        let has = |symbols: &[char]| {
            outermost(tokens).any(|token| matches!(token, Symbol(s) if symbols.contains(&s)))
        };
        if has(&['<', '>', '≤', '≥', '≠']) {
            self.inequality(tokens).filter(|_| !has(&['=', '≈', '∈']))
        } else if has(&['=', '≈', '∈']) {
            self.equation(tokens)
        } else if has(&['∪']) {
            Some(Answer::Union(self.items(&split_on(tokens, &['∪']))))
        } else if has(&[':']) {
            Some(self.ratio(tokens))
        } else if let [set, removed] = split_on(tokens, &['∖'])[..] {
            punctured(self.item(set), self.item(removed))
        } else {
            self.operand(tokens)
        }
    }

    fn operand(&mut self, tokens: Tokens) -> Option<Answer> {
        if let Some((brackets, inside)) = enclosed(tokens) {
            let parts = split_on(inside, &[',']);
            match brackets {
                [OPEN_SET, CLOSE_SET] | ['{', '}'] => {
                    let members = if let [Name(_), Symbol('|' | ':'), condition @ ..] = inside {
                        condition
                    } else {
                        inside
                    };
                    return Some(self.list(members));
                }
                ['(' | '[', ')' | ']'] if parts.len() > 1 => {
                    // Only an interval gives its brackets a meaning.
                    let brackets = if parts.len() > 2 && brackets == ['[', ']'] { ROUND } else { brackets };
                    return Some(Answer::Sequence { brackets, items: self.items(&parts) });
                }
                ROUND | ['[', ']'] => return Some(self.item(inside)),
                _ => {}
            }
        }
        match tokens {
            [Symbol('∞')] | [Symbol('+'), Symbol('∞')] => Some(Answer::Infinity { negative: false }),
            [Symbol('-'), Symbol('∞')] => Some(Answer::Infinity { negative: true }),
            [Symbol('∅')] => Some(Answer::List(Vec::new())),
            [.., Symbol(CLOSE_MATRIX)] => self.matrix(tokens),
            _ => Quantity::read(tokens, &mut self.budget).map(Answer::Quantity),
        }
    }

    /// A matrix, perhaps with a factor before it.
    fn matrix(&mut self, tokens: Tokens) -> Option<Answer> {
        let (factor, matrix) =
            tokens.split_at(tokens.iter().position(|token| *token == Symbol(OPEN_MATRIX))?);
        let factor = match factor {
            [] => Scalar::integer(1).into(),
            [Symbol('-')] => Scalar::integer(-1).into(),
            _ => evaluate(factor, &mut self.budget)?,
        };
        let rows = split_on(enclosed(matrix)?.1, &[NEXT_ROW]).into_iter().filter(|row| !row.is_empty());
        let rows: Vec<_> = rows.map(|row| split_on(row, &['&'])).collect();
        let columns =
            rows.first().map(Vec::len).filter(|&columns| rows.iter().all(|row| row.len() == columns))?;
        let scaled = |cell| {
            let value =
                evaluate(cell, &mut self.budget)?.combine(&factor, &mut self.budget, Scalar::multiply)?;
            Some(Answer::Quantity(value.into()))
        };
        Some(Answer::Matrix {
            columns,
            cells: rows.into_iter().flatten().map(scaled).collect::<Option<_>>()?,
        })
    }

    fn ratio(&mut self, tokens: Tokens) -> Answer {
        let parts = split_on(tokens, &[':']);
        // A time on the hour is that hour.
        if let [hour, [Symbol('0'), Symbol('0'), rest @ ..]] = parts[..]
            && !rest.first().is_some_and(Token::is_digit)
        {
            return self.item(&[hour, rest].concat());
        }
        let terms = self.items(&parts);
        let quotient = match &terms[..] {
            // `5:01` can only be a time.
            [a, b] if parts[1].first() != Some(&Symbol('0')) => {
                a.value().zip(b.value()).and_then(|(a, b)| a.combine(b, &mut self.budget, Scalar::divide))
            }
            _ => None,
        };
        Answer::Ratio { terms, quotient: quotient.map(Quantity::from) }
    }

    /// A chain of `=` and `≈` stands for its result, under the name on its left if it has one.
    fn equation(&mut self, tokens: Tokens) -> Option<Answer> {
        let sides = split_on(tokens, &['=', '≈', '∈']);
        let left = sides[0];
        let left_value = evaluate(left, &mut self.budget);
        let mut items = self.items(&sides);
        let is_calculation = !is_name(left) && items[0].number().is_some();
        let first = usize::from(!is_calculation);
        let right = result(&sides[first..], items.split_off(first))?;
        if left.is_empty() || (is_calculation && right.number().is_some()) {
            return Some(right);
        }
        let balance =
            left_value.zip(right.value()).and_then(|(left, right)| self.difference(&left, right, false));
        let is_unsolved = !is_name(left) && left.iter().filter(|token| matches!(token, Name(_))).count() == 1;
        let name = is_name(left).then(|| spell(left));
        Some(Answer::Equation { name, balance, right: Box::new(right), is_unsolved })
    }

    fn difference(&mut self, left: &Value, right: &Value, keep_sign: bool) -> Option<Value> {
        let difference = left.combine(right, &mut self.budget, Scalar::subtract)?;
        difference.without_scale(&mut self.budget, keep_sign).filter(|value| value.constant().is_none())
    }

    /// Bounds on one name become an interval.
    fn inequality(&mut self, tokens: Tokens) -> Option<Answer> {
        let is_sign = |token: &Token| matches!(token, Symbol('<' | '>' | '≤' | '≥' | '≠'));
        let mut sides = split(tokens, is_sign);
        let mut signs = outermost(tokens).filter(is_sign).collect::<Vec<_>>();
        if let ([name, point], [Symbol('≠')]) = (&sides[..], &signs[..]) {
            return punctured(interval(None, None), self.item(point)).filter(|_| is_name(name));
        }
        if signs.iter().all(|sign| matches!(sign, Symbol('>' | '≥'))) {
            sides.reverse();
            signs.reverse();
        } else if !signs.iter().all(|sign| matches!(sign, Symbol('<' | '≤'))) {
            return None;
        }
        let strict = |at: usize| matches!(signs[at], Symbol('<' | '>'));
        match &self.items(&sides)[..] {
            [low, _, high] if is_name(sides[1]) => {
                Some(interval(Some((low.clone(), strict(0))), Some((high.clone(), strict(1)))))
            }
            [low, _] if is_name(sides[1]) && low.number().is_some() => {
                Some(interval(Some((low.clone(), strict(0))), None))
            }
            [_, high] if is_name(sides[0]) && high.number().is_some() => {
                Some(interval(None, Some((high.clone(), strict(0)))))
            }
            [low, high] => Some(Answer::Inequality {
                strict: strict(0),
                excess: self.difference(high.value()?, low.value()?, true)?,
            }),
            _ => None,
        }
    }
}
