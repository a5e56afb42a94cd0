//! What the name of a tensor says about it.

/// The last parts of the names of tables that are looked up, not multiplied, beside those that say "embed" or "embd".
const TABLES: [&str; 10] = [
    "wte",
    "wpe",
    "shared",
    "relative_attention_bias",
    "token_types",
    "attn_rel_b",
    "emb",
    "tok_emb",
    "pos_emb",
    "final_logits_bias",
];
/// With one of these, a name that says "embed" is that of a layer which makes or changes embeddings.
const ACTIONS: [&str; 4] = ["embed_out", "proj", "mapping", "transform"];
/// The last parts of the names of the tables that can double as the output layer.
const TOKEN_TABLES: [&str; 8] = [
    "embed_tokens",
    "wte",
    "word_embeddings",
    "tok_embeddings",
    "shared",
    "embeddings",
    "tokens_embed",
    "word_embedding",
];
/// CTRL's table of tokens.
const CTRL_TABLE: &str = "transformer.w";

pub(crate) fn last_part(name: &str) -> &str {
    name.rsplit('.').next().unwrap_or(name)
}

/// The layer whose weight a tensor is. A name with no dots is its own layer.
pub(crate) fn layer_of(tensor: &str) -> Option<&str> {
    tensor.strip_suffix(".weight").or((!tensor.contains('.')).then_some(tensor))
}

pub(crate) fn is_table(layer: &str) -> bool {
    let part = last_part(layer);
    TABLES.contains(&part)
        || part.ends_with("embd")
        || layer == CTRL_TABLE
        || (part.contains("embed") && !ACTIONS.iter().any(|word| part.contains(word)))
}

pub(crate) fn is_token_table(layer: &str) -> bool {
    TOKEN_TABLES.contains(&last_part(layer)) || layer == CTRL_TABLE
}

/// Bytes whose order puts `layers.2` before `layers.10`. Each part starts with its length if it is a number.
pub(crate) fn natural_key(name: &str) -> Vec<u8> {
    let mut key = Vec::new();
    for part in name.as_bytes().split(|&byte| byte == b'.') {
        let digits = if part.iter().all(u8::is_ascii_digit) { part.len() as u16 } else { u16::MAX };
        key.extend(digits.to_be_bytes().iter().chain(part).chain(&[0]));
    }
    key
}
