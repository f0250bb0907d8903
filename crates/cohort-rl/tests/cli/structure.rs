//! The crate's folders import only those below them, so each can be read and tested without the ones above.

use std::fs;
use std::path::{Path, PathBuf};

/// From the bottom up. Folders on one level know nothing of each other.
const LEVELS: [&[&str]; 11] = [
    &["support"],
    &["settings", "hub"],
    &["ranks"],
    &["model", "run_folder"],
    &["rollout"],
    &["train::learner"],
    &["train::source"],
    &["train::recorder"],
    &["train"],
    &["commands", "library"],
    &["lib", "main"],
];

/// The level and the folder of a path such as `train::source::batch`.
fn place_of(path: &str) -> (usize, &'static str) {
    let folders =
        LEVELS.iter().enumerate().flat_map(|(level, names)| names.iter().map(move |&name| (level, name)));
    let mut containing = folders.filter(|(_, name)| format!("{path}::").starts_with(&format!("{name}::")));
    containing.next().unwrap_or_else(|| panic!("{path} is in no folder that is listed"))
}

fn source_files(folder: &Path) -> Vec<PathBuf> {
    let paths = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let files = paths.flat_map(|path| if path.is_dir() { source_files(&path) } else { vec![path] });
    files.filter(|path| path.extension().is_some_and(|end| end == "rs")).collect()
}

#[test]
fn imports_only_go_down() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut crossings = 0;
    for file in source_files(&root) {
        let module =
            file.strip_prefix(&root).unwrap().with_extension("").to_str().unwrap().replace('/', "::");
        let (level, folder) = place_of(&module);
        let code = fs::read_to_string(&file).unwrap();
        let leaves_by_super = module == format!("{folder}::mod") && code.contains("\nuse super::");
        assert!(
            !leaves_by_super && !code.contains("super::super"),
            "{module} must name other folders by `crate::`"
        );
        for rest in code.split("crate::").skip(1) {
            let import = rest.split(|c: char| !c.is_alphanumeric() && c != '_' && c != ':').next().unwrap();
            let (other_level, other) = place_of(import);
            assert!(
                other == folder || other_level < level,
                "{module} imports {import}, which is not below it"
            );
            crossings += usize::from(other != folder);
        }
    }
    assert!(crossings > 100, "the imports were not found");
}
