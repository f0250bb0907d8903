//! Other trainers' options, turned into Cohort's settings. Nothing outside this module knows of them.
//!
//! Each trainer is a table of [`Rule`]s. An option is translated where it stands, so layers keep their order.
//! Every table is always read; the dialect decides only the defaults and the few words that differ in meaning.

mod adam;
mod areal;
mod areal_algorithm;
mod areal_defaults;
mod areal_document;
mod areal_norms;
mod areal_sampling;
mod areal_task;
mod references;
mod rule;
mod translator;
mod trinity;
mod trl;
mod trl_batches;
mod trl_distill;
mod trl_mixture;
mod trl_precision;
mod trl_rewards;
mod trl_sampling;
mod trl_schedule;
mod trl_sft;
mod trl_task;
mod trl_tools;
mod trl_trainer;
mod verl;
mod verl_algorithm;

use rule::{Rule, Table, matches};
use translator::{Given, PRESET, Translator};

use crate::settings::{Entry, Layer, Merged, Source, is_setting, settle_corrections, unknown_setting};
use crate::support::error::Result;

#[derive(Clone, Copy, PartialEq)]
enum Dialect {
    Trl,
    TrlSft,
    TrlDistill,
    McGrpo,
    Cppo,
    Trinity,
    Verl,
    Areal,
}

/// Each dialect's name for `dialect=`, and its trainer's.
const DIALECTS: [(Dialect, &str, &str); 8] = [
    (Dialect::Trl, "trl", "TRL"),
    (Dialect::TrlSft, "trl_sft", "TRL"),
    (Dialect::TrlDistill, "trl_distill", "TRL"),
    (Dialect::McGrpo, "mc_grpo", "MC-GRPO"),
    (Dialect::Cppo, "cppo", "CPPO"),
    (Dialect::Trinity, "trinity", "Trinity-RFT"),
    (Dialect::Verl, "verl", "verl"),
    (Dialect::Areal, "areal", "AReaL"),
];

const TEMPLATE: &str = "chat_template";
const STOP_TOKENS: &str =
    "the model's end tokens always stop it; for other tokens, give their text as rollout.stop";

/// Short names that many trainers share, and that say nothing about the dialect.
const COMMON: Table = &[
    ("dialect", Rule::Read),
    ("temperature", Rule::Is("rollout.temperature")),
    ("top_p", Rule::Is("rollout.top_p")),
    ("top_k", Rule::With(top_k)),
    ("min_p", Rule::Optional("rollout.min_p")),
    ("kl_coef", Rule::Is("algorithm.kl_coef")),
    ("entropy_coef", Rule::Is("algorithm.entropy_coef")),
];

static TABLES: [(Option<Dialect>, Table); 17] = [
    (None, COMMON),
    (Some(Dialect::Trl), trl::RULES),
    (Some(Dialect::Trl), trl_mixture::RULES),
    (Some(Dialect::Trl), trl_sampling::RULES),
    (Some(Dialect::Trl), trl_schedule::RULES),
    (Some(Dialect::Trl), trl_sft::RULES),
    (Some(Dialect::Trl), trl_sft::GENERAL_RULES),
    (Some(Dialect::Trl), trl_distill::RULES),
    (Some(Dialect::Trl), trl_distill::GKD_RULES),
    (Some(Dialect::McGrpo), trl::MC_GRPO_RULES),
    (Some(Dialect::Cppo), trl::CPPO_RULES),
    (Some(Dialect::Areal), areal_task::RULES),
    (Some(Dialect::Areal), areal_sampling::RULES),
    (Some(Dialect::Areal), areal_algorithm::RULES),
    (Some(Dialect::Areal), areal::RULES),
    (Some(Dialect::Trinity), trinity::RULES),
    (Some(Dialect::Verl), verl::RULES),
];

/// The same layers in Cohort's own spelling, over one of the dialect's defaults.
pub fn translate(mut layers: Vec<Layer>, notes: &mut Vec<String>) -> Result<Vec<Layer>> {
    trl::read_none_as_no_template(&mut layers);
    areal_document::compose(&mut layers)?;
    let entries = || layers.iter().flat_map(|layer| &layer.entries);
    if let Some(entry) = entries().find(|entry| !is_setting(&entry.key) && !is_option(&entry.key)) {
        return Err(unknown_setting(entry, option_names()));
    }
    let choice = choose(&layers, notes)?;
    let has_areals = choice.dialect == Dialect::Areal || areal_document::is_involved(&layers);
    let areals_defaults = has_areals.then(|| areal_defaults::beneath(&entries().collect::<Vec<_>>()));
    let mut translator = Translator::new(layers, choice.dialect, choice.takes_defaults)?;
    translator.assume(areals_defaults.unwrap_or_default());
    trl_trainer::choose_algorithm(&mut translator)?;
    if choice.takes_defaults {
        match choice.dialect {
            Dialect::Trinity => trinity::defaults(&mut translator),
            Dialect::Verl => verl::defaults(&mut translator),
            Dialect::Areal => areal::defaults(&mut translator),
            _ => trl::defaults(&mut translator),
        }
    }
    for option in translator.options() {
        let usual = find(&option.entry.key).map(|(_, rule)| rule);
        let special = areal::reading(&translator, &option.entry);
        if let Some(rule) = special.or(trl_trainer::reading(&translator, &option.entry)).or(usual) {
            rule.apply(&mut translator, &option)?;
        }
    }
    if has_areals {
        areal::translate_combinations(&mut translator)?;
    }
    translator.refuse_what_is_lacking()?;
    trl_tools::bound_episodes(&mut translator);
    trl_batches::translate(&mut translator)?;
    trl_schedule::translate_floor(&mut translator)?;
    verl::minibatch(&mut translator)?;
    verl_algorithm::groups_of_one(&mut translator)?;
    let mut layers = translator.finish(notes)?;
    settle_corrections(&mut layers, notes)?;
    let doubts = layers.iter().flat_map(|layer| &layer.entries).filter_map(super::doubts::in_output);
    notes.extend(doubts.map(|doubt| format!("warning: {doubt}")));
    Ok(layers)
}

/// Whether `key` is another trainer's option.
pub fn is_option(key: &str) -> bool {
    !is_setting(key) && find(key).is_some()
}

/// Whether `--key a b` is a list, as with argparse's `nargs`.
pub fn takes_several_words(key: &str) -> bool {
    matches!(
        key,
        "reward_funcs" | "reward_weights" | "report_to" | "eval_dataset_names" | "lora_target_modules"
    )
}

/// Whether the value of `key` on a command line is text, however much it looks like YAML.
pub fn takes_text(key: &str) -> bool {
    matches(verl::TEMPLATE, key) || matches(trinity::TEMPLATE, key)
}

/// Whether `key: {}` says something, although it has no entries.
pub fn counts_when_empty(key: &str) -> bool {
    areal_defaults::is_optional_section(key)
}

fn option_names() -> impl Iterator<Item = &'static str> {
    let names = TABLES.iter().flat_map(|(_, table)| *table).flat_map(|(names, _)| names.split_whitespace());
    names.filter(|name| !name.contains('*'))
}

/// An option that Cohort does not know may well be the start of another, so only a slip counts as a misspelling.
fn refuse_misspelling(entry: &Entry) -> Result<()> {
    let is_near = |name| cohort_spelling::gap(&entry.key, name).is_some_and(|gap| gap.is_slip());
    if option_names().any(is_near) { Err(unknown_setting(entry, option_names())) } else { Ok(()) }
}

/// The first rule for `key`, and whose it is.
fn find(key: &str) -> Option<(Option<Dialect>, &'static Rule)> {
    TABLES.iter().find_map(|&(dialect, table)| Some((dialect, rule::find(table, key)?)))
}

fn owner(entry: &Entry) -> Option<Dialect> {
    find(&entry.key).filter(|_| !is_setting(&entry.key))?.0
}

struct Choice {
    dialect: Dialect,
    takes_defaults: bool,
}

/// Takes the dialect from `dialect=`, or else from the keys, and says which.
fn choose(layers: &[Layer], notes: &mut Vec<String>) -> Result<Choice> {
    let entries = || layers.iter().flat_map(|layer| &layer.entries);
    let all: Vec<_> = entries().collect();
    let trainer = || -> Result<_> {
        let own = own_settings(layers)?;
        Ok(trl_trainer::recognise(&all, &own, describes_the_run(layers, Dialect::TrlSft)))
    };
    let inferred = match infer(&all) {
        Some((dialect, key)) if dialect.is_built_on_trl() => trainer()?.or(Some((dialect, key))),
        other => other,
    };
    let named = entries().rfind(|entry| entry.key == "dialect").filter(|entry| !entry.value.is_null());
    let name = named.map(|entry| entry.text().to_lowercase().replace('-', "_"));
    let (dialect, takes_defaults, reason) = match (named, inferred) {
        (Some(entry), _) if name.as_deref() != Some("cohort") => {
            let known = DIALECTS.iter().find(|(_, known, _)| name.as_deref() == Some(known));
            let names = DIALECTS.map(|(_, name, _)| name).join(", ");
            let (dialect, ..) =
                known.ok_or_else(|| entry.fault(format!("it must be one of {names}, cohort")))?;
            let trainer = if *dialect == Dialect::Trl { trainer()? } else { None };
            (
                trainer.map_or(*dialect, |(dialect, _)| dialect),
                true,
                format!("as given ({})", entry.origin.source),
            )
        }
        (_, Some((dialect, key))) => {
            (dialect, named.is_none() && describes_the_run(layers, dialect), format!("inferred from {key}"))
        }
        (_, None) => return Ok(Choice { dialect: Dialect::Trl, takes_defaults: false }),
    };
    let (name, trainer) = dialect.names();
    notes.push(if takes_defaults {
        format!(
            "note: dialect {name}, {reason}: options and defaults are {trainer}'s. dialect= changes that."
        )
    } else {
        format!(
            "note: dialect {name}, {reason}. Defaults stay Cohort's; dialect={name} takes {trainer}'s too."
        )
    });
    Ok(Choice { dialect, takes_defaults })
}

/// What the entries in Cohort's own spelling add up to.
fn own_settings(layers: &[Layer]) -> Result<Merged> {
    let mut layers = layers.to_vec();
    layers.iter_mut().for_each(|layer| layer.entries.retain(|entry| is_setting(&entry.key)));
    Merged::new(&layers)
}

/// The dialect with the most keys, and a key that shows it. TRL's forks are known by the keys that they add.
fn infer(entries: &[&Entry]) -> Option<(Dialect, String)> {
    let keys_of = |dialect| entries.iter().filter(move |entry| owner(entry) == Some(dialect));
    let count = |dialects: &&[Dialect]| dialects.iter().flat_map(|&dialect| keys_of(dialect)).count();
    let families = [
        &[Dialect::Areal][..],
        &[Dialect::Verl],
        &[Dialect::Trinity],
        &[Dialect::Cppo, Dialect::McGrpo, Dialect::Trl],
    ];
    let family = families.into_iter().max_by_key(count)?;
    let (dialect, entry) = family.iter().find_map(|&dialect| Some((dialect, keys_of(dialect).next()?)))?;
    let fork = entries.iter().find_map(|entry| Some((trl::fork_of_project(entry)?, entry)));
    let (dialect, entry) = fork.filter(|_| dialect == Dialect::Trl).unwrap_or((dialect, entry));
    Some((dialect, entry.key.clone()))
}

/// Whether a file, or a command line with no recipe, is mostly in another trainer's words. One borrowed flag
/// on top of a recipe must not change the settings that it does not name.
fn describes_the_run(layers: &[Layer], dialect: Dialect) -> bool {
    // A command of `trl sft` may be so short that the words which it shares with Cohort would outvote it.
    let is_shared = |entry: &&Entry| {
        entry.key == TEMPLATE
            || dialect.preset().is_some() && [PRESET, "seed", "report_to"].contains(&entry.key.as_str())
    };
    let has_recipe = layers.iter().any(|layer| matches!(layer.source, Source::Recipe(_) | Source::File(_)));
    layers.iter().filter(|layer| layer.source != Source::CommandLine || !has_recipe).any(|layer| {
        let foreign = layer.entries.iter().filter(|entry| owner(entry).is_some()).count();
        let own = layer.entries.iter().filter(|entry| is_setting(&entry.key));
        let is_lone_flag = foreign == 1 && own.clone().any(|entry| !entry.value.is_null());
        !is_lone_flag && foreign > own.filter(|entry| !is_shared(entry)).count()
    })
}

impl Dialect {
    fn names(self) -> (&'static str, &'static str) {
        let (_, name, trainer) = DIALECTS[self as usize];
        (name, trainer)
    }

    /// The algorithm of a trainer that does no RL.
    fn preset(self) -> Option<&'static str> {
        match self {
            Self::TrlSft => Some("sft"),
            Self::TrlDistill => Some("distill"),
            _ => None,
        }
    }

    fn is_built_on_trl(self) -> bool {
        !matches!(self, Self::Trinity | Self::Verl | Self::Areal)
    }
}

/// Others write "off" as -1.
fn top_k(translator: &mut Translator, option: &Given) -> Result<()> {
    if option.entry.value == -1 {
        translator.set(option, "rollout.top_k", 0);
    } else {
        translator.pass(option, "rollout.top_k");
    }
    Ok(())
}

/// Hydra takes braces only between quotes, which are no part of the template.
fn template(translator: &mut Translator, option: &Given) -> Result<()> {
    match option.entry.value.as_str() {
        Some(unquoted) => translator.set(option, TEMPLATE, unquoted),
        None => translator.pass(option, TEMPLATE),
    }
    Ok(())
}

/// Steps between checkpoints. Where the trainer would write none, they are left to the clock.
fn save_interval(translator: &mut Translator, option: &Given) -> Result<()> {
    if option.number()? < 1.0 {
        translator.ignore(option);
    } else {
        translator.correct(option, "save.every", option.count()?, serde_json::Value::Null);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const MANUAL: &str = include_str!("../../../../../docs/migrating.md");

    fn rules() -> impl Iterator<Item = &'static (&'static str, Rule)> {
        TABLES.iter().flat_map(|(_, table)| *table)
    }

    fn readings() -> impl Iterator<Item = &'static (&'static str, Rule)> {
        trl_sft::READINGS.iter().chain(trl_distill::READINGS)
    }

    #[test]
    fn every_rule_is_reached_and_leads_to_settings() {
        for (names, rule) in rules() {
            for name in names.split_whitespace() {
                let key = name.replace('*', "x");
                assert!(is_option(&key), "{name} is one of Cohort's own settings");
                assert!(std::ptr::eq(find(&key).unwrap().1, rule), "an earlier rule takes {name}");
            }
        }
        for (names, _) in readings() {
            assert!(names.split_whitespace().all(is_option), "a reading of {names} is never asked for");
        }
        for (names, rule) in rules().chain(readings()) {
            let targets: Vec<_> = match rule {
                Rule::Is(key) | Rule::Optional(key) | Rule::Positive(key) | Rule::If(_, Rule::Is(key)) => {
                    vec![*key]
                }
                Rule::OneOf(choices) => {
                    choices.iter().flat_map(|(_, text)| text.split_whitespace()).collect()
                }
                _ => Vec::new(),
            };
            for target in targets {
                assert!(is_setting(target.split('=').next().unwrap()), "{names} leads to {target}");
            }
        }
    }

    fn has_effect(rule: &Rule) -> bool {
        match rule {
            Rule::NoEffect | Rule::Only(_) | Rule::Lacking(_) | Rule::Unknown => false,
            Rule::OneOf(choices) => choices.iter().any(|(_, settings)| !settings.is_empty()),
            Rule::If(_, rule) => has_effect(rule),
            _ => true,
        }
    }

    #[test]
    fn the_manual_names_every_option_that_has_an_effect() {
        let effective = rules().chain(readings()).filter(|(_, rule)| has_effect(rule));
        let firsts = effective.filter_map(|(names, _)| {
            names.split_whitespace().next()?.trim_end_matches(".*").rsplit('.').next()
        });
        let missing: Vec<_> = firsts.filter(|name| !MANUAL.contains(name)).collect();
        assert!(missing.is_empty(), "{missing:?}");
    }
}
