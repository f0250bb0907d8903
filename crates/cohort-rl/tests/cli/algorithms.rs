//! `cohort algorithms`, and the manual's page on them.

use cohort_algo::{PRESETS, Settings};
use serde_json::Value;

use crate::support::cohort;

#[test]
fn the_list_has_a_line_for_each_preset() {
    let list = cohort(&["algorithms"]).ok().stdout;
    let names: Vec<&str> = list.lines().filter_map(|line| line.split(' ').next()).collect();
    assert_eq!(names.len(), 40);
    assert!(names.contains(&"mc_grpo_upstream_gsm8k"));
}

#[test]
fn a_printed_preset_reads_back_as_itself() {
    for preset in PRESETS {
        let mut yaml: Value =
            serde_saphyr::from_str(&cohort(&["algorithms", preset.name]).ok().stdout).unwrap();
        let printed = yaml["algorithm"].as_object_mut().unwrap();
        assert_eq!(printed.shift_remove("preset").unwrap(), preset.name);
        assert_eq!(Settings::default().with(printed).unwrap(), preset.settings());
    }
    assert!(cohort(&["algorithms", "dapo"]).stdout.contains("clip_high: 0.28  # grpo: 0.2\n"));
}

#[test]
fn an_unknown_name_gets_a_suggestion() {
    cohort(&["algorithms", "drgrpo"]).refused(&["did you mean dr_grpo?"]);
}

#[test]
fn the_manual_has_every_setting_and_every_preset_as_it_is() {
    let manual = include_str!("../../../../docs/algorithms.md");
    for name in Settings::default().to_map().keys() {
        assert!(manual.contains(&format!("`{name}`")), "{name}");
    }
    for preset in PRESETS {
        let spell = |(name, value): (String, Value)| format!("`{name}={value}`").replace('"', "");
        let changes: Vec<String> = preset.overrides().into_iter().map(spell).collect();
        let row =
            format!("| `{}` | {} | {} | {} |", preset.name, preset.summary, changes.join(" "), preset.source);
        assert!(manual.contains(&row), "the manual lacks the row\n{row}");
    }
}
