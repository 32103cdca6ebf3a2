//! A request's prompt, reduced to what decides its prefix-cache hits.

use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, LazyLock};

use tailrace::v1::{GenerateRequest, TokenizeRequest, generate_request, tokenize_request};

/// The router's own hashes of a prompt: one for each full block, covering the salt and all tokens up to the block's
/// end. They are unrelated to a worker's block hashes. A collision costs only a poor choice of worker.
pub type Fingerprints = Arc<[u64]>;

static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);

/// A prompt's tokens, after truncation. The default is an empty prompt, which matches no cache and so is routed by
/// load alone.
#[derive(Default)]
pub struct Prompt {
    tokens: Vec<i32>,
    pub salt: String,
    /// The first position whose logits the request needs. The worker computes from there on, even if it is cached.
    computed_from: usize,
}

/// A request's input: token ids, or a text or chat that a worker has to tokenize first.
pub enum Input {
    Tokens(Vec<i32>),
    Text(TokenizeRequest),
}

impl Input {
    /// Moves the input out of `request`.
    pub fn take(request: &mut GenerateRequest) -> Self {
        let input = match request.input.take() {
            None => return Self::Tokens(Vec::new()),
            Some(generate_request::Input::PromptTokenIds(tokens)) => return Self::Tokens(tokens.ids),
            Some(generate_request::Input::Prompt(text)) => tokenize_request::Input::Prompt(text),
            Some(generate_request::Input::Chat(chat)) => tokenize_request::Input::Chat(chat),
        };
        let add_special_tokens = request.sampling_params.as_ref().and_then(|params| params.add_special_tokens);
        Self::Text(TokenizeRequest { input: Some(input), add_special_tokens, ..Default::default() })
    }
}

impl Prompt {
    /// Applies the request's options to its tokens. Invalid options are no error here: the worker refuses them.
    pub fn new(mut tokens: Vec<i32>, request: GenerateRequest) -> Self {
        if request.lora_request.is_some() {
            // An adapter's blocks are keyed by a digest of its files, which only the worker can compute.
            return Self::default();
        }
        let params = request.sampling_params.unwrap_or_default();
        if let Some(kept) = params.truncate_prompt_tokens.and_then(|kept| usize::try_from(kept).ok()) {
            tokens.drain(..tokens.len().saturating_sub(kept));
        }
        let needs_prompt_logits = params.return_context_logits
            || params.prompt_logprobs.is_some()
            || params.additional_model_outputs.iter().any(|output| output.gather_context);
        // A negative start counts from the end. Every request needs the last position's logits, to sample from.
        let start = if needs_prompt_logits { params.prompt_logits_start() } else { -1 };
        let distance = start.unsigned_abs() as usize;
        let computed_from = if start < 0 { tokens.len().saturating_sub(distance) } else { distance.min(tokens.len()) };
        Self { tokens, salt: request.cache_salt, computed_from }
    }

    /// The leading tokens that a worker could take from its prefix cache.
    pub fn reusable(&self) -> &[i32] {
        &self.tokens[..self.computed_from]
    }

    /// Hashes the prompt's full blocks. A block size of 0 means a worker with no paged cache, and gives no hashes.
    pub fn fingerprints(&self, tokens_per_block: usize) -> Fingerprints {
        if tokens_per_block == 0 {
            return Fingerprints::default();
        }
        let mut hash = HASHER.hash_one(&self.salt);
        let mut hashes = Vec::with_capacity(self.tokens.len() / tokens_per_block);
        for block in self.tokens.chunks_exact(tokens_per_block) {
            hash = HASHER.hash_one((hash, block));
            hashes.push(hash);
        }
        hashes.into()
    }
}

#[cfg(test)]
mod tests {
    use tailrace::v1::{AdditionalModelOutput, SamplingParams};

    use super::*;

    fn prompt(tokens: &[i32], salt: &str, params: SamplingParams) -> Prompt {
        let request = GenerateRequest { sampling_params: Some(params), cache_salt: salt.into(), ..Default::default() };
        Prompt::new(tokens.into(), request)
    }

    #[test]
    fn only_what_the_worker_would_reuse_counts() {
        let truncated = |kept| SamplingParams { truncate_prompt_tokens: Some(kept), ..Default::default() };
        assert_eq!(prompt(&[1, 2, 3, 4], "", truncated(3)).reusable(), [2, 3]);
        assert_eq!(prompt(&[1, 2, 3, 4], "", truncated(9)).reusable(), [1, 2, 3]);
        assert_eq!(prompt(&[1, 2, 3, 4], "", truncated(-1)).reusable(), [1, 2, 3]);
        let scored = SamplingParams { prompt_logprobs: Some(0), ..Default::default() };
        assert!(prompt(&[1, 2, 3, 4], "", scored.clone()).reusable().is_empty());
        let from = |start| SamplingParams { prompt_logits_start: Some(start), ..scored.clone() };
        assert_eq!(prompt(&[1, 2, 3, 4], "", from(2)).reusable(), [1, 2]);
        assert_eq!(prompt(&[1, 2, 3, 4], "", from(-3)).reusable(), [1]);
        let hidden = |gather_context| SamplingParams {
            additional_model_outputs: vec![AdditionalModelOutput { name: "hidden_states".into(), gather_context }],
            ..Default::default()
        };
        assert!(prompt(&[1, 2, 3, 4], "", hidden(true)).reusable().is_empty());
        assert_eq!(prompt(&[1, 2, 3, 4], "", hidden(false)).reusable(), [1, 2, 3]);
    }

    #[test]
    fn a_fingerprint_covers_the_salt_and_all_earlier_blocks() {
        let of = |tokens: &[i32], salt| prompt(tokens, salt, SamplingParams::default()).fingerprints(2);
        let plain = of(&[1, 2, 3, 4], "");
        assert_eq!(of(&[1, 2, 3, 4, 5], ""), plain);
        assert_ne!(of(&[0, 2, 3, 4], "")[1], plain[1]);
        assert_ne!(of(&[1, 2, 3, 4], "salt")[1], plain[1]);
    }
}
