//! The reference cases in `algorithms.json`. Each says in `source` which trainer's code computed its numbers.

use cohort_algo::{Row, Settings};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::assert_within;

fn vectors() -> Value {
    serde_json::from_str(include_str!("../algorithms.json")).unwrap()
}

fn typed<T: DeserializeOwned>(value: &Value) -> T {
    T::deserialize(value).unwrap()
}

#[test]
fn every_case_gives_the_reference_numbers() {
    let vectors = vectors();
    let tolerance = (typed(&vectors["tolerance"]["abs"]), typed(&vectors["tolerance"]["rel"]));
    let cases: Vec<Value> = typed(&vectors["cases"]);
    assert_eq!(cases.len(), 136);
    for case in cases {
        let name = case["name"].as_str().unwrap();
        let want = &case["expected"];
        let settings: Settings = typed(&case["settings"]);
        assert_eq!(settings.validate(), Ok(()), "{name}");
        let batch: Vec<Value> = typed(&vectors["batches"][case["batch"].as_str().unwrap()]);
        let (rows, logp): (Vec<Row>, Vec<Vec<f64>>) =
            batch.iter().map(|row| (typed::<Row>(row), typed::<Vec<f64>>(&row["logp"]))).unzip();

        let got = settings.batch_loss(&rows, &logp);
        assert_eq!(got.kept, typed::<Vec<usize>>(&want["kept"]), "{name}");
        assert_within(&got.advantages, &typed::<Vec<f64>>(&want["advantages"]), tolerance, name);
        assert_within(&[got.loss], &[typed(&want["loss"])], tolerance, name);
        assert_within(&got.grad.concat(), &typed::<Vec<Vec<f64>>>(&want["grad"]).concat(), tolerance, name);
    }
}

#[test]
fn the_defaults_and_presets_are_the_reference_ones() {
    let vectors = vectors();
    assert_eq!(Settings::default(), typed(&vectors["defaults"]));
    assert_eq!(crate::rewarded_presets().count(), vectors["presets"].as_object().unwrap().len());
    for preset in crate::rewarded_presets() {
        // The cases do not sample, so they have no allocation.
        let want = Settings { allocation: preset.name == "cppo", ..typed(&vectors["presets"][preset.name]) };
        assert_eq!(preset.settings(), want, "{}", preset.name);
    }
}
