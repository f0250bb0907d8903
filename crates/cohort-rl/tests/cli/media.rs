//! An image is refused before the model is looked for.

use crate::resume::edit_fingerprint;
use crate::runs::workspace;
use crate::support::Scratch;

#[test]
fn every_command_refuses_an_image_before_it_asks_for_the_model() {
    let scratch = Scratch::new();
    scratch.write("text.jsonl", r#"{"prompt": "Why?", "answer": "1"}"#);
    scratch.write("images.jsonl", r#"{"prompt": "<image>How many?", "answer": "1", "images": ["cats.png"]}"#);
    for command in [
        "train reward=number data.train=images.jsonl",
        "train reward=number data.train=text.jsonl data.test=images.jsonl",
        "train reward=number data.train=text.jsonl warm_start.data=images.jsonl warm_start.steps=1",
        "train algorithm=sft data.train=images.jsonl",
        "eval reward=number data.test=images.jsonl",
        "generate --input images.jsonl",
        "score --input images.jsonl",
    ] {
        let args = Vec::from_iter(command.split(' ').chain(["model=not/cached"]));
        scratch.run(&args).refused(&["images.jsonl, line 1: `images` holds an image"]);
    }
}

#[test]
fn supervised_steps_that_an_earlier_release_began_go_on_with_the_images_that_it_ignored() {
    for settings in [
        "algorithm=sft reward=null data.train=test.jsonl",
        "warm_start.data=test.jsonl warm_start.steps=1 steps=1",
    ] {
        let scratch = workspace(7, 7);
        scratch.train("run", &format!("{settings} save.every=1"));
        let examples = String::from_utf8(scratch.read("test.jsonl")).unwrap();
        scratch.write("test.jsonl", examples.replace('}', r#","image":"cat.png"}"#));
        let resume = |steps| scratch.run(&["train", "--resume", "run", steps]);
        resume("steps=3").refused(&["`image` holds an image"]);

        edit_fingerprint(&scratch, "run/checkpoints/step-2", |stored| stored["reading"] = "second".into());
        resume("steps=3").exits(0, &["resuming after step 2"]);
        resume("steps=4").ok();
    }
}
