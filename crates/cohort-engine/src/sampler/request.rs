//! What the sampler is asked, and what it answers.

#[derive(Clone, Copy, Debug)]
pub struct Sampling {
    /// 0 is greedy.
    pub temperature: f32,
    /// 1 is off.
    pub top_p: f32,
    /// 0 is off.
    pub top_k: usize,
    /// 0 is off.
    pub min_p: f32,
    pub max_tokens: usize,
}

#[derive(Clone, Debug)]
pub struct Request {
    pub prompt: Vec<u32>,
    pub sampling: Sampling,
    /// Decides every draw: see [`random_key`](crate::random_key).
    pub key: u64,
}

/// Ordered as the requests were submitted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub(super) u64);

#[derive(Clone, Debug, PartialEq)]
pub struct Sampled {
    pub ids: Vec<u32>,
    pub logprobs: Vec<f32>,
    pub finish: Finish,
    /// That of the weights which drew its first token, as [`Sampler::resume`](crate::Sampler::resume) was told it.
    pub version: usize,
}

/// What a request has drawn so far.
#[derive(Clone, Copy, Default)]
pub struct Draft<'a> {
    pub ids: &'a [u32],
    pub logprobs: &'a [f32],
    pub version: usize,
}

/// Tokens that one set of weights drew, with all that came before them.
pub struct Specimen {
    pub context: Vec<u32>,
    pub ids: Vec<u32>,
    pub logprobs: Vec<f32>,
}

impl Sampled {
    pub fn as_draft(&self) -> Draft<'_> {
        Draft { ids: &self.ids, logprobs: &self.logprobs, version: self.version }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    /// The last id is an end token, or the caller's rule found the completion whole.
    Stop,
    Length,
}

/// What the sampler needs to know of the tokenizer.
#[derive(Clone, Debug)]
pub struct Vocabulary {
    pub end_tokens: Vec<u32>,
    /// Ids from this one on are never drawn.
    pub decodable: usize,
}

/// Counted over the life of one [`Sampler`](crate::Sampler).
#[derive(Clone, Copy, Debug, Default)]
pub struct SamplerStats {
    pub passes: usize,
    pub computed_tokens: usize,
    pub peak_pages: usize,
    pub preemptions: usize,
}
