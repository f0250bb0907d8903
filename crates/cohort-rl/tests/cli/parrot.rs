//! A model that says fixed replies, so that a test can put any reply through the whole binary.
//!
//! It is a Llama whose one layer does nothing, so each token alone decides the next. Every piece of a reply is
//! a token of its own, embedded on an axis of its own, and the output layer maps that axis to the next piece.

use std::fs;

use serde_json::{Map, Value, json};

use crate::support::{Scratch, model};

const WIDTH: usize = 32;
/// The tokenizer of the `llama` fixture has this many ids. The last ends a turn.
const USUAL_TOKENS: usize = 291;
const END: usize = USUAL_TOKENS - 1;
/// After the final norm, this makes any other token 10^12 times less likely.
const EAGERNESS: f32 = 5.0;

/// Says one of its replies, each as likely, and stops.
#[derive(Default)]
pub struct Parrot {
    replies: Vec<Vec<String>>,
    special: Vec<String>,
    opening: String,
    template: Option<String>,
}

impl Parrot {
    /// Each reply is one token.
    pub fn saying(replies: &[&str]) -> Self {
        replies.iter().fold(Self::default(), |parrot, reply| parrot.or_pieces(&[reply]))
    }

    /// One more reply, with a token for each piece. No piece may occur twice, or end a prompt.
    pub fn or_pieces(mut self, pieces: &[&str]) -> Self {
        self.replies.push(pieces.iter().map(|&piece| piece.to_owned()).collect());
        self
    }

    /// The pieces that its tokenizer marks as special.
    pub fn special(self, pieces: &[&str]) -> Self {
        Self { special: pieces.iter().map(|&piece| piece.to_owned()).collect(), ..self }
    }

    /// What its chat template puts at the start of the assistant's turn.
    pub fn opening(self, text: &str) -> Self {
        Self { opening: text.to_owned(), ..self }
    }

    /// In place of the usual one, which writes each message as `<|turn|>ROLE\nTEXT<|end_of_turn|>\n`.
    pub fn template(self, source: &str) -> Self {
        Self { template: Some(source.to_owned()), ..self }
    }

    /// Makes it the model `folder` of `scratch`.
    pub fn write(&self, scratch: &Scratch, folder: &str) {
        let vocab_size = USUAL_TOKENS + self.pieces().count();
        let config = json!({
            "architectures": ["LlamaForCausalLM"], "model_type": "llama", "hidden_act": "silu",
            "hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 1,
            "num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": vocab_size,
            "rms_norm_eps": 1e-6, "max_position_embeddings": 8192, "rope_theta": 1e4,
            "tie_word_embeddings": false, "eos_token_id": END,
        });
        let tokenizer_config = json!({
            "bos_token": "<|begin|>", "eos_token": "<|end_of_turn|>", "pad_token": "<|end_of_text|>",
            "tokenizer_class": "PreTrainedTokenizerFast", "chat_template": self.chat_template(),
        });
        scratch.write(&format!("{folder}/config.json"), config.to_string());
        scratch.write(&format!("{folder}/tokenizer_config.json"), tokenizer_config.to_string());
        scratch.write(&format!("{folder}/tokenizer.json"), self.tokenizer().to_string());
        scratch.write(&format!("{folder}/model.safetensors"), safetensors(&self.weights(vocab_size)));
    }

    fn pieces(&self) -> impl Iterator<Item = &String> {
        self.replies.iter().flatten()
    }

    fn chat_template(&self) -> String {
        let turns = "{% for m in messages %}{{ '<|turn|>' + m.role + '\\n' + m.content + '<|end_of_turn|>\\n' }}\
                     {% endfor %}";
        let opening = json!(format!("<|turn|>assistant\n{}", self.opening));
        let usual = format!("{turns}{{% if add_generation_prompt %}}{{{{ {opening} }}}}{{% endif %}}");
        self.template.clone().unwrap_or(usual)
    }

    fn tokenizer(&self) -> Value {
        let usual = fs::read(format!("{}/tokenizer.json", model("llama"))).unwrap();
        let mut tokenizer: Value = serde_json::from_slice(&usual).unwrap();
        let added = (USUAL_TOKENS..).zip(self.pieces()).map(|(id, piece)| {
            json!({"id": id, "content": piece, "special": self.special.contains(piece),
                   "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
        });
        tokenizer["added_tokens"].as_array_mut().unwrap().extend(added);
        tokenizer
    }

    fn weights(&self, vocab_size: usize) -> Vec<Tensor> {
        assert!(self.pieces().count() < WIDTH, "a parrot has room for {} pieces", WIDTH - 1);
        let mut embedding = Tensor::filled("model.embed_tokens.weight", &[vocab_size, WIDTH], 0.0);
        let mut head = Tensor::filled("lm_head.weight", &[vocab_size, WIDTH], 0.0);
        // All the usual tokens lie on axis 0, after which a reply starts.
        (0..USUAL_TOKENS).for_each(|token| embedding.values[token * WIDTH] = 1.0);
        let mut token = USUAL_TOKENS;
        for reply in &self.replies {
            let mut axis = 0;
            for _ in reply {
                head.values[token * WIDTH + axis] = EAGERNESS;
                axis = 1 + token - USUAL_TOKENS;
                embedding.values[token * WIDTH + axis] = 1.0;
                token += 1;
            }
            head.values[END * WIDTH + axis] = EAGERNESS;
        }
        let norms = ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"]
            .map(|name| Tensor::filled(&format!("model.{name}.weight"), &[WIDTH], 1.0));
        let projections =
            ["self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o", "mlp.gate", "mlp.up", "mlp.down"]
                .map(|name| Tensor::filled(&format!("model.layers.0.{name}_proj.weight"), &[WIDTH; 2], 0.0));
        [embedding, head].into_iter().chain(norms).chain(projections).collect()
    }
}

pub struct Tensor {
    name: String,
    shape: Vec<usize>,
    values: Vec<f32>,
}

impl Tensor {
    pub fn filled(name: &str, shape: &[usize], value: f32) -> Self {
        Self { name: name.to_owned(), shape: shape.to_vec(), values: vec![value; shape.iter().product()] }
    }
}

/// The bytes of a file that holds `tensors` in f32.
pub fn safetensors(tensors: &[Tensor]) -> Vec<u8> {
    let mut header = Map::new();
    let mut body = Vec::new();
    for Tensor { name, shape, values } in tensors {
        let start = body.len();
        body.extend(values.iter().flat_map(|value| value.to_le_bytes()));
        header.insert(
            name.clone(),
            json!({"dtype": "F32", "shape": shape, "data_offsets": [start, body.len()]}),
        );
    }
    let mut header = Value::Object(header).to_string().into_bytes();
    header.resize(header.len().next_multiple_of(8), b' ');
    [&(header.len() as u64).to_le_bytes()[..], &header, &body].concat()
}

#[test]
fn a_parrot_says_each_of_its_replies_and_nothing_else() {
    let scratch = Scratch::new();
    let parrot =
        Parrot::saying(&["Yes."]).or_pieces(&["No,", "<|cough|>", " never."]).special(&["<|cough|>"]);
    parrot.opening("Well: ").write(&scratch, "m");
    let said = |scratch: &Scratch| {
        let prompts = "{\"prompt\": \"Is it?\"}\n".repeat(24);
        let lines = scratch.pipe(&["generate", "model=m", "threads=1"], prompts).ok().lines();
        let texts = lines.iter().map(|line| line["text"].as_str().unwrap().to_owned());
        Vec::from_iter(std::collections::BTreeSet::from_iter(texts))
    };
    assert_eq!(said(&scratch), ["No, never.", "Yes."]);
    Parrot::saying(&["Yes."]).template("{{ messages[0].content }}").write(&scratch, "m");
    assert_eq!(said(&scratch), ["Yes."]);
}
