//! `builtin:countdown`, a model that is only a description: a small Llama, with a token for each word of the puzzles.
//! Its files are written into the cache, since a model is a folder to all that reads or saves one.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde_json::{Map, json};
use tempfile::NamedTempFile;

use super::environment::Hub;
use super::{CONFIG, TOKENIZER};
use crate::support::error::{Error, Result};

pub const PREFIX: &str = "builtin:";
const NAME: &str = "builtin:countdown";
const END: &str = "<end>";
const WORDS: &str = "+ - * / = , ; : make from";

pub fn description(hub: &Hub, name: &str) -> Result<PathBuf> {
    if name != NAME {
        return Err(no_weights(name));
    }
    let folder = hub.cache.join(".cohort").join("countdown");
    write_files(&folder).map_err(|cause| {
        Error::input(format!(
            "cannot write the files of {NAME} to {}: {cause}. Set HF_HOME to a folder that you can write to",
            folder.display()
        ))
    })?;
    Ok(folder)
}

pub fn no_weights(name: &str) -> Error {
    Error::input(match name {
        NAME => format!("{NAME} has no weights; add init=random, or name a run that has trained it"),
        _ => format!("there is no model `{name}`; the only built-in one is {NAME}"),
    })
}

fn write_files(folder: &Path) -> io::Result<()> {
    let numbers = (0..100).map(|number| number.to_string());
    let words = [END.to_owned()].into_iter().chain(numbers).chain(WORDS.split(' ').map(str::to_owned));
    let vocabulary = Map::from_iter(words.zip(0..).map(|(word, id)| (word, json!(id))));
    let config = json!({
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": vocabulary.len(),
        "hidden_size": 128,
        "intermediate_size": 384,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "max_position_embeddings": 1024,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000,
        "tie_word_embeddings": false,
        "bos_token_id": null,
        "eos_token_id": 0,
    });
    let end = json!({
        "id": 0, "content": END, "special": true,
        "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
    });
    // The unknown token is not among the words, so a prompt with any other word is refused.
    let tokenizer = json!({
        "version": "1.0",
        "added_tokens": [end],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "<unknown>"},
    });
    let tokenizer_config = json!({"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END});

    fs::create_dir_all(folder)?;
    for (name, content) in
        [(CONFIG, config), (TOKENIZER, tokenizer), ("tokenizer_config.json", tokenizer_config)]
    {
        // Another run may be reading them.
        let mut file = NamedTempFile::new_in(folder)?;
        writeln!(file, "{content:#}")?;
        file.persist(folder.join(name))?;
    }
    Ok(())
}
