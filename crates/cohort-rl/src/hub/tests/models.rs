use std::fs;
use std::path::Path;
use std::time::Duration;

use super::fails;
use super::mock::{ID, Mock, Mode};
use crate::hub::{Hub, download_description, download_model, model_folder};

pub const MODEL: &[(&str, &str)] = &[
    ("config.json", include_str!("../../../../../fixtures/models/qwen2/config.json")),
    ("tokenizer.json", include_str!("../../../../../fixtures/models/qwen2/tokenizer.json")),
    ("tokenizer_config.json", "{}"),
    ("model.safetensors", "weights"),
    ("pytorch_model.bin", "pickled"),
    ("onnx/model.onnx", "exported"),
];

pub fn weights(folder: &Path) -> String {
    fs::read_to_string(folder.join("model.safetensors")).unwrap()
}

#[test]
fn a_description_comes_without_weights_and_they_can_follow() {
    let mock = Mock::new(MODEL);
    let folder = download_description(&mock.online(), ID).unwrap();
    assert_eq!(mock.state().downloads, ["config.json", "tokenizer.json", "tokenizer_config.json"]);
    assert_eq!(download_description(&mock.offline(), ID).unwrap(), folder);
    assert_eq!(weights(&download_model(&mock.online(), ID).unwrap()), "weights");
}

#[test]
fn only_the_needed_files_are_downloaded_once_into_pythons_layout() {
    let mock = Mock::new(MODEL);
    let folder = download_model(&mock.online(), ID).unwrap();
    assert_eq!(download_model(&mock.online(), ID).unwrap(), folder);
    let expected = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"];
    assert_eq!(mock.state().downloads, expected);

    let home = mock.cache.path().join("models--owner--name");
    assert_eq!(folder, home.join("snapshots").join(fs::read_to_string(home.join("refs/main")).unwrap()));
    assert_eq!(weights(&folder), "weights");
}

#[test]
fn a_model_of_another_family_is_refused_before_its_weights_are_downloaded() {
    let mock = Mock::new(&[&MODEL[1..], &[("config.json", r#"{"model_type": "gpt2"}"#)]].concat());
    fails(download_model(&mock.online(), ID), 2, &["gpt2", "not supported"]);
    assert_eq!(mock.state().downloads, ["config.json"]);
}

#[test]
fn a_tokenizer_that_cannot_be_read_is_refused_before_the_weights_are_downloaded() {
    let mock = Mock::new(MODEL);
    mock.state().files.insert("tokenizer.json".into(), r#"{"model": {"type": "Unheard"}}"#.into());
    fails(download_model(&mock.online(), ID), 2, &["tokenizer.json"]);
    assert_eq!(mock.state().downloads, ["config.json", "tokenizer.json", "tokenizer_config.json"]);
}

#[test]
fn an_adapter_comes_with_its_bases_checksum_and_its_template_if_it_has_them() {
    let names =
        ["adapter_config.json", "adapter_model.safetensors", "base_checksum.json", "chat_template.jinja"];
    for names in [&names[..2], &names[..]] {
        let mock = Mock::new(&Vec::from_iter(names.iter().map(|&name| (name, name))));
        let folder = download_model(&mock.online(), ID).unwrap();
        assert_eq!(mock.state().downloads, names);
        fs::remove_file(folder.join("chat_template.jinja")).ok();
        assert_eq!(download_model(&mock.offline(), ID).unwrap(), folder);
    }
}

#[test]
fn a_processors_files_are_downloaded_and_a_cache_without_them_still_serves() {
    let mock =
        Mock::new(&[MODEL, &[("preprocessor_config.json", "{ }"), ("chat_template.json", "{  }")]].concat());
    let folder = download_model(&mock.online(), ID).unwrap();
    assert_eq!(
        mock.state().downloads[3..],
        ["preprocessor_config.json", "chat_template.json", "model.safetensors"]
    );
    fs::remove_file(folder.join("preprocessor_config.json")).unwrap();
    assert_eq!(download_model(&mock.offline(), ID).unwrap(), folder);
}

#[test]
fn shards_are_those_that_the_index_names() {
    let index = r#"{"weight_map": {"a": "1.safetensors", "b": "2.safetensors", "c": "1.safetensors"}}"#;
    let extra = [("model.safetensors.index.json", index), ("1.safetensors", "1"), ("all.safetensors", "12")];
    let mock = Mock::new(&[&MODEL[..2], &extra].concat());
    fails(download_model(&mock.online(), ID), 2, &["has no 2.safetensors"]);
    mock.state().files.insert("2.safetensors".into(), "2".into());
    download_model(&mock.online(), ID).unwrap();
    assert_eq!(mock.state().downloads[3..], ["1.safetensors", "2.safetensors"]);
}

#[test]
fn an_update_gives_one_whole_folder_and_downloads_only_what_changed() {
    let mock = Mock::new(MODEL);
    download_model(&mock.online(), ID).unwrap();
    mock.state().files.insert("model.safetensors".into(), "trained".into());
    let folder = download_model(&mock.online(), ID).unwrap();
    assert_eq!(mock.state().downloads[4..], ["model.safetensors"]);
    assert_eq!(weights(&folder), "trained");
    assert!(folder.join("config.json").exists());
    assert_eq!(download_model(&mock.offline(), ID).unwrap(), folder);
}

#[test]
fn the_files_of_one_commit_are_not_taken_for_anothers() {
    let mock = Mock::new(MODEL);
    mock.state().upload_while_listing = Some(("model.safetensors".into(), "trained".into()));
    fails(download_model(&mock.online(), ID), 1, &["was updated", "try again"]);
    assert_eq!(weights(&download_model(&mock.online(), ID).unwrap()), "trained");
}

#[test]
fn the_cache_serves_when_the_hub_cannot_or_may_not_be_asked() {
    let mock = Mock::new(MODEL);
    fails(download_model(&mock.offline(), ID), 2, &[ID, "HF_HUB_OFFLINE"]);
    assert_eq!(mock.state().requests, 0);
    let folder = download_model(&mock.online(), ID).unwrap();
    mock.state().mode = Mode::Down;
    assert_eq!(download_model(&mock.online(), ID).unwrap(), folder);

    // As Python leaves it: without our listing.
    fs::remove_dir_all(mock.cache.path().join("models--owner--name/.cohort")).unwrap();
    assert_eq!(download_model(&mock.offline(), ID).unwrap(), folder);
    fs::remove_file(folder.join("model.safetensors")).unwrap();
    fails(download_model(&mock.offline(), ID), 2, &["lacks model.safetensors", "HF_HUB_OFFLINE"]);
}

#[test]
fn no_network_is_named_and_is_not_waited_for_without_end() {
    let mock = Mock::new(MODEL);
    mock.state().mode = Mode::Down;
    fails(download_model(&mock.online(), ID), 1, &[ID, "check the network", "local folder"]);
    mock.state().mode = Mode::Silent;
    let hasty = Hub { timeout: Duration::from_millis(20), ..mock.online() };
    fails(download_model(&hasty, ID), 1, &["timed out"]);
}

#[test]
fn private_and_gated_models_need_the_token() {
    for (mode, cause) in [(Mode::Private, "if it is private"), (Mode::Gated, "accept its terms")] {
        let mock = Mock::new(MODEL);
        mock.state().mode = mode;
        fails(download_model(&mock.online(), ID), 2, &[ID, cause, "HF_TOKEN"]);
        let folder = download_model(&mock.trusted(), ID).unwrap();
        assert_eq!(weights(&folder), "weights");
    }
}

#[test]
fn a_model_without_safetensors_is_refused_before_any_download() {
    let mock = Mock::new(MODEL);
    mock.state().files.remove("model.safetensors");
    fails(download_model(&mock.online(), ID), 2, &["has no model.safetensors", "save_pretrained"]);
    assert!(mock.state().downloads.is_empty());
}

#[test]
fn an_error_page_or_a_cut_file_does_not_stay_in_the_cache() {
    let mock = Mock::new(MODEL);
    mock.state().mode = Mode::Failing("model.safetensors");
    fails(download_model(&mock.online(), ID), 1, &["503", "try again"]);
    mock.state().mode = Mode::ErrorPage("model.safetensors");
    fails(download_model(&mock.online(), ID), 1, &["damaged model.safetensors", "try again"]);
    mock.state().mode = Mode::Public;
    let folder = download_model(&mock.online(), ID).unwrap();
    assert_eq!(weights(&folder), "weights");
    fs::write(folder.join("model.safetensors"), "wei").unwrap();
    assert_eq!(weights(&download_model(&mock.online(), ID).unwrap()), "weights");
}

#[test]
fn a_mistyped_path_is_not_sent_to_the_hub() {
    let mock = Mock::new(MODEL);
    for path in ["runs/first/modle", "./model", "/model", "~/model", "my model", "model/", "../model", ""] {
        fails(download_model(&mock.online(), path), 2, &["there is no folder", path]);
    }
    assert_eq!(mock.state().requests, 0);
    fails(download_model(&mock.online(), "runs/first"), 2, &["no folder runs/first", "no such model"]);
}

#[test]
fn the_variables_are_those_of_huggingface_hub() {
    let home = tempfile::tempdir().unwrap();
    fs::write(home.path().join("token"), "saved\n").unwrap();
    let with = |variables: &[(&str, &str)]| {
        let variables = [variables, &[("HF_HOME", home.path().to_str().unwrap())]].concat();
        Hub::from_variables(|name| variables.iter().find(|pair| pair.0 == name).map(|pair| pair.1.into()))
    };
    let plain = with(&[]);
    assert_eq!(plain.cache, home.path().join("hub"));
    assert_eq!(plain.token.unwrap(), "saved");
    assert!(!plain.offline);
    assert_eq!(with(&[("HF_TOKEN", "given")]).token.unwrap(), "given");
    assert_eq!(with(&[("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")]).token, None);
    assert_eq!(with(&[("HUGGINGFACE_HUB_CACHE", "/old")]).cache, Path::new("/old"));
    assert_eq!(with(&[("HUGGINGFACE_HUB_CACHE", "/old"), ("HF_HUB_CACHE", "/new")]).cache, Path::new("/new"));
    assert!(with(&[("TRANSFORMERS_OFFLINE", "true")]).offline);
    fails(download_model(&with(&[("HF_ENDPOINT", "mirror:80")]), ID), 2, &["HF_ENDPOINT", "https://"]);
}

#[test]
fn a_local_folder_is_used_as_it_is() {
    let folder = env!("CARGO_MANIFEST_DIR");
    assert_eq!(model_folder(folder).unwrap(), Path::new(folder));
    fails(model_folder(&format!("{folder}/Cargo.toml")), 2, &["is a file", "config.json"]);
}

#[test]
#[ignore = "needs the network"]
fn a_real_model_is_downloaded() {
    let folder = model_folder("HuggingFaceTB/SmolLM2-135M-Instruct").unwrap();
    assert!(fs::read_to_string(folder.join("config.json")).unwrap().contains("LlamaForCausalLM"));
    assert!(fs::metadata(folder.join("model.safetensors")).unwrap().len() > 2 * 134_000_000);
}
