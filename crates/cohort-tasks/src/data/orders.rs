//! `builtin:orders`: customers' notes, each with the JSON record of its order. No test note is a training note.

use serde_json::{Value, json};

use super::Split;
use crate::hash::stable_hash;

const TRAINING_NOTES: usize = 1000;
const TEST_NOTES: usize = 100;

const NAMES: &str = "Amara Ben Carla Dmitri Elena Farid Grace Hugo Ines Jonas Keiko Liam Maya Noor Oscar Priya Rosa \
                     Samir Tara Victor Wendy Yusuf Zoe Anton Bianca Chen Daria Emil Fiona Gustav Hana Ivan Julia Kofi \
                     Lena Marco Nadia Omar Paula Ravi Sofia Tomas Uma Vera Walter Ximena Yara Zain Alice Bruno Clara \
                     David Erin Felix Gina Henry Iris Jamal Karen Leo";
const CITIES: &str = "Lisbon Oslo Cairo Lima Dublin Seoul Vienna Nairobi Toronto Madrid Perth Denver Athens Mumbai \
                      Prague Boston Geneva Manila Bristol Austin Berlin Tokyo Quito Accra Warsaw Sydney Naples Dakar \
                      Havana Zurich Lagos Osaka Seattle Helsinki Bogota Ankara Glasgow Jakarta Munich Ottawa Porto Riga \
                      Santiago Tunis Venice Chicago Hanoi Leeds Milan Paris Rome Dallas Delhi Kyoto Lyon Miami";
const GOODS: &str = "mugs lamps chairs towels candles notebooks pillows baskets helmets blankets plates kettles \
                     umbrellas mirrors scarves clocks spoons jackets pencils buckets ladders carpets bottles hammers \
                     cameras wallets brushes tents bowls desks gloves kites magnets napkins ovens puzzles radios \
                     sandals trays vases whistles batteries cushions drums folders guitars hats jars";
const COUNTS: &str = "two three four five six seven eight nine ten eleven twelve";
const REQUESTS: [&str; 6] = [
    "Please send COUNT GOODS to NAME in CITY.",
    "This is NAME from CITY. I would like COUNT GOODS.",
    "Our shop in CITY needs COUNT more GOODS. Thanks, NAME.",
    "NAME called and ordered COUNT GOODS for the CITY office.",
    "Could you ship COUNT GOODS to CITY? The parcel is for NAME.",
    "Hello, my name is NAME. I live in CITY and want to buy COUNT of your GOODS.",
];
const URGENT: [&str; 3] = [" It is urgent.", " Please hurry!", " We need them by tomorrow."];
const PATIENT: [&str; 3] = ["", " There is no rush.", " Next month is fine."];

pub(super) fn rows(split: Split) -> impl Iterator<Item = Value> {
    let count = if split == Split::Train { TRAINING_NOTES } else { TEST_NOTES };
    (0..count).map(move |number| order(split, number))
}

fn order(split: Split, number: usize) -> Value {
    let draw = |what: &str, choices: usize| {
        (stable_hash(format!("{split:?} {number} {what}").as_bytes()) >> 32) as usize % choices
    };
    let word = |words: &'static str| {
        let all = Vec::from_iter(words.split_whitespace());
        all[draw(words, all.len())]
    };
    let [name, city, goods] = [NAMES, CITIES, GOODS].map(word);
    let counts = Vec::from_iter(COUNTS.split_whitespace().zip(2..));
    let (count_in_words, count) = counts[draw("count", counts.len())];
    let is_urgent = draw("urgency", 2) == 0;
    let endings = if is_urgent { URGENT } else { PATIENT };

    let request = REQUESTS[draw("request", REQUESTS.len())]
        .replace("NAME", name)
        .replace("CITY", city)
        .replace("GOODS", goods)
        .replace("COUNT", count_in_words);
    json!({
        "prompt": request + endings[draw("ending", endings.len())],
        "answer": format!(r#"{{"name": "{name}", "city": "{city}", "item": "{goods}", "count": {count}, "urgent": {is_urgent}}}"#),
    })
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn no_order_is_in_both_splits() {
        let orders = |split| HashSet::<String>::from_iter(rows(split).map(|row| row["answer"].to_string()));
        assert_eq!(orders(Split::Test).difference(&orders(Split::Train)).count(), TEST_NOTES);
    }
}
