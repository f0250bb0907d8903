//! Seeded random cases. What is equal is worked out here in machine integers.

use cohort_verify::{Kind, Verifier};
use fastrand::Rng;

use crate::{boxed, expect};

const CASES: usize = 500;

#[track_caller]
fn compare(expected: bool, gold: &str, answer: &str) {
    expect(expected, Kind::Math, &[(gold, boxed(answer))]);
}

/// Random arithmetic, with its value as a numerator and a denominator.
fn arithmetic(rng: &mut Rng, depth: u32) -> (String, i128, i128) {
    if depth == 0 {
        let hundredths = rng.i128(1..3000);
        return match rng.bool() {
            true => (format!("{}.{:02}", hundredths / 100, hundredths % 100), hundredths, 100),
            false => (hundredths.to_string(), hundredths, 1),
        };
    }
    let ((x, a, b), (y, c, d)) = (arithmetic(rng, depth - 1), arithmetic(rng, depth - 1));
    match rng.u8(..4) {
        0 => (format!("({x}) + ({y})"), a * d + c * b, b * d),
        1 => (format!("{x} - \\left({y}\\right)"), a * d - c * b, b * d),
        2 if c != 0 => (format!("\\dfrac{{{x}}}{{{y}}}"), a * d, b * c),
        _ => (format!("({x}) \\cdot ({y})"), a * c, b * d),
    }
}

#[test]
fn arithmetic_equals_its_value_and_not_the_next_fraction() {
    let mut rng = Rng::with_seed(1);
    for _ in 0..CASES {
        let (text, numerator, denominator) = arithmetic(&mut rng, 3);
        compare(true, &format!("\\frac{{{numerator}}}{{{denominator}}}"), &text);
        compare(false, &format!("\\frac{{{}}}{{{denominator}}}", numerator + 1), &text);
    }
}

#[test]
fn a_product_equals_its_expansion_for_any_symbol() {
    let mut rng = Rng::with_seed(2);
    for _ in 0..CASES {
        let [a, b, c, d] = [(); 4].map(|()| rng.i32(-20..=20));
        let x = rng.choice(["x", "t", "\\theta", "\\pi", "i", "\\sqrt{7}"]).unwrap();
        let product = format!("({a}{x}{b:+})({c}{x}{d:+})");
        let expansion = |error: i32| format!("{}{x}^2{:+}{x}{:+}", a * c, a * d + b * c + error, b * d);
        compare(true, &product, &expansion(0));
        compare(false, &product, &expansion(1));
    }
}

#[test]
fn order_matters_in_tuples_and_not_in_lists() {
    let mut rng = Rng::with_seed(3);
    for _ in 0..CASES {
        let items: Vec<String> = (0..rng.usize(2..6)).map(|_| rng.i32(-5..5).to_string()).collect();
        let mut shuffled = items.clone();
        rng.shuffle(&mut shuffled);
        let gold = items.join(", ");
        let answer = shuffled.join(", ");
        compare(true, &gold, &answer);
        compare(false, &gold, &shuffled[1..].join(", "));
        compare(items == shuffled, &format!("({gold})"), &format!("({answer})"));
    }
}

/// The fuzzer's dictionary, so that both explore the same syntax.
fn fragments() -> Vec<String> {
    let entries = include_str!("../../../../fuzz/judge.dict").lines().filter(|line| line.starts_with('"'));
    entries.map(|entry| serde_json::from_str(&entry.replace("\\x", "\\u00")).unwrap()).collect()
}

#[test]
fn no_text_is_right_for_two_different_golds() {
    let mut rng = Rng::with_seed(4);
    let fragments = fragments();
    let mut accepted = 0;
    for _ in 0..20 * CASES {
        let mut text = String::new();
        for _ in 0..rng.usize(1..12) {
            match rng.u8(..20) {
                0 => text.push(rng.char(..'\u{2300}')),
                1..5 => text.push(rng.choice(['1', '2', '3', 'A', 'B', 'C', ' ']).unwrap()),
                _ => text.push_str(rng.choice(&fragments).unwrap()),
            }
        }
        for (kind, golds) in
            [(Kind::Number, ["1", "2", "3"]), (Kind::Math, ["1", "2", "3"]), (Kind::Choice, ["A", "B", "C"])]
        {
            for completion in [&text, &boxed(&text)] {
                let right =
                    golds.iter().filter(|gold| Verifier::new(kind).judge(gold, completion).correct).count();
                assert!(right <= 1, "{completion:?} as {kind:?}");
                accepted += right;
            }
        }
    }
    assert!(accepted > CASES, "only {accepted} texts were right for any gold");
}
