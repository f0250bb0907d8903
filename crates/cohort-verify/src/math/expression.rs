//! Evaluates an expression as it is parsed, by recursive descent.

use std::f64::consts::{E, PI};

use num_bigint::BigInt;
use num_complex::Complex64;

use super::DEEPEST;
use super::scalar::Scalar;
use super::token::Token::{self, Command, Name, Symbol};
use super::token::{GAP, spell};
use super::value::{Budget, Value};

pub fn evaluate(tokens: &[Token], budget: &mut Budget) -> Option<Value> {
    let mut parser = Parser { rest: tokens, budget, depth: 0, in_bars: false };
    parser.sum().filter(|_| parser.rest.is_empty())
}

pub fn is_function(name: &str) -> bool {
    real_function(name).is_some()
}

fn real_function(name: &str) -> Option<fn(f64) -> f64> {
    Some(match name {
        "sin" => libm::sin,
        "cos" => libm::cos,
        "tan" => libm::tan,
        "cot" => |x| 1.0 / libm::tan(x),
        "sec" => |x| 1.0 / libm::cos(x),
        "csc" => |x| 1.0 / libm::sin(x),
        "arcsin" => libm::asin,
        "arccos" => libm::acos,
        "arctan" => libm::atan,
        "sinh" => libm::sinh,
        "cosh" => libm::cosh,
        "tanh" => libm::tanh,
        "exp" => libm::exp,
        "ln" => libm::log,
        "log" => libm::log10,
        _ => return None,
    })
}

struct Parser<'a> {
    rest: &'a [Token<'a>],
    budget: &'a mut Budget,
    depth: usize,
    /// Inside `|…|`, where the next bar closes.
    in_bars: bool,
}

impl<'a> Parser<'a> {
    fn eat(&mut self, symbol: char) -> bool {
        let found = self.rest.first() == Some(&Symbol(symbol));
        self.rest = &self.rest[usize::from(found)..];
        found
    }

    fn nested(&mut self, parse: impl FnOnce(&mut Self) -> Option<Value>) -> Option<Value> {
        self.depth += 1;
        let value = if self.depth <= DEEPEST { parse(self) } else { None };
        self.depth -= 1;
        value
    }

    fn sum(&mut self) -> Option<Value> {
        let mut total = self.product()?;
        while matches!(self.rest, [Symbol('+' | '-'), ..]) {
            total = total.combine(&self.product()?, self.budget, Scalar::add)?;
        }
        Some(total)
    }

    fn product(&mut self) -> Option<Value> {
        let mut product = self.signed(Self::power)?;
        loop {
            product = if self.eat('*') {
                product.combine(&self.signed(Self::power)?, self.budget, Scalar::multiply)?
            } else if self.eat('/') {
                product.combine(&self.signed(Self::power)?, self.budget, Scalar::divide)?
            } else if self.factor_follows() {
                product.combine(&self.power()?, self.budget, Scalar::multiply)?
            } else {
                return Some(product);
            };
        }
    }

    fn factor_follows(&self) -> bool {
        match self.rest.first() {
            Some(Symbol('|')) => !self.in_bars,
            Some(Symbol(symbol)) => matches!(symbol, '0'..='9' | '(' | '[' | '{' | 'π' | '√'),
            Some(Name(_) | Command(_)) => true,
            _ => false,
        }
    }

    fn signed(&mut self, parse: fn(&mut Self) -> Option<Value>) -> Option<Value> {
        let mut negative = false;
        while let [Symbol(sign @ ('+' | '-' | '$')), rest @ ..] = self.rest {
            negative ^= *sign == '-';
            self.rest = rest;
        }
        let value = parse(self)?;
        if negative { value.map(self.budget, |x| Some(x.negate())) } else { Some(value) }
    }

    fn power(&mut self) -> Option<Value> {
        let mut value = self.nested(Self::atom)?;
        loop {
            value = if self.eat('^') {
                value.combine(&self.nested(Self::exponent)?, self.budget, Scalar::power)?
            } else if !matches!(self.rest, [_, Symbol('!'), ..]) && self.eat('!') {
                value.map(self.budget, Scalar::factorial)?
            } else if self.eat('°') {
                value.combine(&Scalar::float(PI / 180.0)?.into(), self.budget, Scalar::multiply)?
            } else {
                return Some(value);
            };
        }
    }

    fn exponent(&mut self) -> Option<Value> {
        self.signed(|parser| {
            let base = parser.operand()?;
            if !parser.eat('^') {
                return Some(base);
            }
            base.combine(&parser.nested(Self::exponent)?, parser.budget, Scalar::power)
        })
    }

    /// What follows `^`, `_` or `\sqrt`: an atom, but never a mixed number.
    fn operand(&mut self) -> Option<Value> {
        if self.rest.first()?.is_digit() { self.decimal().map(Value::from) } else { self.nested(Self::atom) }
    }

    /// An argument of `\frac`, which without braces is a single digit.
    fn argument(&mut self) -> Option<Value> {
        self.eat(GAP);
        let [Symbol(digit @ '0'..='9'), rest @ ..] = self.rest else { return self.nested(Self::atom) };
        self.rest = rest;
        Some(Scalar::integer(digit.to_digit(10)?).into())
    }

    fn atom(&mut self) -> Option<Value> {
        if matches!(self.rest, [Symbol('0'..='9' | '.'), ..]) {
            return self.number();
        }
        match *self.rest.split_off_first()? {
            Symbol('(') => self.until(')'),
            Symbol('[') => self.until(']'),
            Symbol('{') => self.until('}'),
            Symbol('|') => self.until('|')?.map(self.budget, Scalar::absolute),
            Symbol('π') => Scalar::float(PI).map(Value::from),
            Symbol('√') => self.root(),
            Name(name) => self.variable(name),
            Command("frac") => self.argument()?.combine(&self.argument()?, self.budget, Scalar::divide),
            Command("binom") => self.argument()?.combine(&self.argument()?, self.budget, Scalar::choose),
            Command(name) => self.function(name),
            _ => None,
        }
    }

    fn until(&mut self, close: char) -> Option<Value> {
        let outer = std::mem::replace(&mut self.in_bars, close == '|');
        let value = self.sum();
        self.in_bars = outer;
        value.filter(|_| self.eat(close))
    }

    fn root(&mut self) -> Option<Value> {
        let index = if self.eat('[') { self.until(']')? } else { Scalar::integer(2).into() };
        self.operand()?.combine(&index, self.budget, |x, index| x.power(&Scalar::integer(1).divide(index)?))
    }

    fn variable(&mut self, name: &str) -> Option<Value> {
        if self.eat('_') {
            let braced = self.eat('{');
            let length = if braced { self.rest.iter().position(|token| *token == Symbol('}'))? } else { 1 };
            let subscript = spell(self.rest.split_off(..length)?);
            self.rest = &self.rest[usize::from(braced)..];
            return Some(Value::variable(&format!("{name}_{subscript}")));
        }
        match name {
            "i" => Scalar::float(Complex64::I).map(Value::from),
            "e" => Scalar::float(E).map(Value::from),
            _ => Some(Value::variable(name)),
        }
    }

    /// `\sin^2 2x`, `\tan^{-1}(3)`, `\log_2 8`.
    fn function(&mut self, name: &str) -> Option<Value> {
        let mut function = real_function(name)?;
        let base = if name == "log" && self.eat('_') { Some(self.operand()?) } else { None };
        let mut exponent = if self.eat('^') { Some(self.operand()?) } else { None };
        if exponent.take_if(|exponent| exponent.equals(&Scalar::integer(-1).into())).is_some() {
            function = real_function(&format!("arc{name}"))?;
        }
        self.eat(GAP);
        let mut value = self.nested(Self::function_argument)?.map(self.budget, |x| x.apply(function))?;
        if let Some(base) = base {
            value = value.combine(&base, self.budget, |log, base| log.divide(&base.apply(function)?))?;
        }
        match exponent {
            Some(exponent) => value.combine(&exponent, self.budget, Scalar::power),
            None => Some(value),
        }
    }

    /// Without brackets, the argument runs to the next operator or function: `\sin 5x \cos x`.
    fn function_argument(&mut self) -> Option<Value> {
        if matches!(self.rest, [Symbol('(' | '{'), ..]) {
            return self.atom();
        }
        let mut argument = self.signed(Self::power)?;
        while self.factor_follows() && !matches!(self.rest, [Command(name), ..] if is_function(name)) {
            argument = argument.combine(&self.power()?, self.budget, Scalar::multiply)?;
        }
        Some(argument)
    }

    /// A decimal, or a mixed number such as `2\frac{1}{2}` or `2 1/2`.
    fn number(&mut self) -> Option<Value> {
        let whole = self.decimal()?;
        let after_whole = self.rest;
        if whole.is_integer()
            && let Some(fraction) = self.proper_fraction()
        {
            return Value::from(whole).combine(&fraction.into(), self.budget, Scalar::add);
        }
        self.rest = after_whole;
        Some(whole.into())
    }

    fn proper_fraction(&mut self) -> Option<Scalar> {
        let (numerator, denominator) = match self.rest.split_off_first()? {
            Command("frac") => (self.whole_argument()?, self.whole_argument()?),
            Symbol(GAP) => {
                let numerator = self.digits();
                (numerator, self.eat('/').then(|| self.digits())?)
            }
            _ => return None,
        };
        let numerator = numerator.parse::<u64>().ok()?;
        let denominator = denominator.parse::<u64>().ok()?;
        (numerator < denominator).then(|| Scalar::ratio(numerator, denominator))
    }

    /// The digits of `{12}`, or one bare digit.
    fn whole_argument(&mut self) -> Option<String> {
        self.eat(GAP);
        if self.eat('{') {
            return Some(self.digits()).filter(|_| self.eat('}'));
        }
        self.rest.split_off(..1).filter(|token| token[0].is_digit()).map(spell)
    }

    fn digits(&mut self) -> String {
        let digits;
        (digits, self.rest) =
            self.rest.split_at(self.rest.iter().take_while(|token| token.is_digit()).count());
        spell(digits)
    }

    /// `12`, `.5`, `0.1\overline{6}` or `6.72e-05`.
    fn decimal(&mut self) -> Option<Scalar> {
        let whole = self.digits();
        if !self.eat('.') {
            let value = Scalar::integer(whole.parse::<BigInt>().ok()?);
            // `2e-1` is likelier to mean Euler's number than `2e5` or `2e-05` is.
            let has_exponent = matches!(self.rest, [_, Symbol('0'..='9'), ..] | [_, _, Symbol('0'), ..]);
            return if has_exponent { self.times_power_of_ten(value) } else { Some(value) };
        }
        let places = self.digits();
        let ten_to = |digits: &str| BigInt::from(10).pow(digits.len() as u32);
        let numerator: BigInt = format!("0{whole}{places}").parse().ok()?;
        if let [Command("overline" | "bar" | "dot"), rest @ ..] = self.rest {
            self.rest = rest;
            let period = self.whole_argument().filter(|_| !self.rest.first().is_some_and(Token::is_digit))?;
            let nines = ten_to(&period) - 1;
            return Some(Scalar::ratio(
                numerator * &nines + period.parse::<BigInt>().ok()?,
                ten_to(&places) * nines,
            ));
        }
        self.times_power_of_ten((!places.is_empty()).then(|| Scalar::ratio(numerator, ten_to(&places)))?)
    }

    fn times_power_of_ten(&mut self, value: Scalar) -> Option<Scalar> {
        let (sign, skipped) = match self.rest {
            [Name("e" | "E"), Symbol('0'..='9'), ..] => (1, 1),
            [Name("e" | "E"), Symbol('+'), Symbol('0'..='9'), ..] => (1, 2),
            [Name("e" | "E"), Symbol('-'), Symbol('0'..='9'), ..] => (-1, 2),
            _ => return Some(value),
        };
        self.rest = &self.rest[skipped..];
        let exponent = sign * i32::from(self.digits().parse::<u8>().ok()?);
        value.multiply(&Scalar::integer(10).power(&Scalar::integer(exponent))?)
    }
}
