//! The options from which TRL takes the number format of its arithmetic.

use super::Dialect;
use super::translator::{Given, Translator};
use crate::support::error::Result;

pub fn bf16(translator: &mut Translator, option: &Given) -> Result<()> {
    if option.switch()? {
        translator.set(option, "precision", "bf16");
    } else if !translator.has("fp16", "true") {
        translator.imply(option, "precision", "f32");
    }
    Ok(())
}

pub fn fp16(translator: &mut Translator, option: &Given) -> Result<()> {
    if option.switch()? {
        as_bf16(translator, option)
    } else {
        translator.ignore(option)
    }
    Ok(())
}

fn as_bf16(translator: &mut Translator, option: &Given) {
    translator.imply(option, "precision", "bf16");
    translator.note(format!("{} runs in bf16, which needs no scaling of the loss.", option.entry));
}

/// With `bf16`, the type of the weights does not decide that of the arithmetic.
pub fn dtype(translator: &mut Translator, option: &Given) -> Result<()> {
    if option.is("float16") {
        as_bf16(translator, option);
        return Ok(());
    }
    // TRL's `bf16` is on by default.
    let is_trl = matches!(translator.dialect, Dialect::Trl | Dialect::TrlSft | Dialect::TrlDistill);
    if option.is("float32") && translator.takes_defaults && is_trl && translator.get("bf16").is_none() {
        translator.disregard(option, "precision", "f32", "bf16=False");
        return Ok(());
    }
    let float32 =
        if translator.has("bf16", "true") || translator.has("fp16", "true") { "" } else { "precision=f32" };
    translator.choose(option, &[("bfloat16", "precision=bf16"), ("float32", float32), ("auto", "")]);
    Ok(())
}

pub fn load_in_4bit(translator: &mut Translator, option: &Given) -> Result<()> {
    if !option.switch()? {
        translator.ignore(option);
        return Ok(());
    }
    translator.set(option, "quantize", "nf4");
    if let Some(levels) = translator.get("bnb_4bit_quant_type").filter(|levels| !levels.is("nf4")) {
        translator
            .note(format!("{} is passed over: the weights are held in NF4, which loses less.", levels.entry));
    }
    if let Some(nested) = translator.get("use_bnb_nested_quant").filter(|nested| nested.is("true")) {
        translator
            .note(format!("{} is passed over: the scales stay exact, for 0.4 bits a weight.", nested.entry));
    }
    Ok(())
}
