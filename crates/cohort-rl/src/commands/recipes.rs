//! `cohort recipes`: lists the built-in recipes, or prints one.

use crate::settings::{RECIPES, Recipe};
use crate::support::console::print;
use crate::support::error::Result;

#[derive(clap::Args)]
pub struct Args {
    /// Print this recipe as YAML, ready to save and edit
    name: Option<String>,
}

pub fn run(args: Args) -> Result<()> {
    if let Some(name) = args.name {
        return print(Recipe::named(&name)?.yaml);
    }
    let width = RECIPES.iter().map(|recipe| recipe.name.len()).max().unwrap_or(0);
    let line = |recipe: &Recipe| format!("{:width$}  {}\n", recipe.name, recipe.summary());
    print(&RECIPES.iter().map(line).collect::<String>())
}
