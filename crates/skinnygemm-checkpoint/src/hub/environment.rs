//! The variables that Hugging Face's own tools go by.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

/// How long a download may bring nothing, unless `HF_HUB_DOWNLOAD_TIMEOUT` says otherwise.
const STALL_TIME: Duration = Duration::from_secs(10);

fn setting(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn is_on(name: &str) -> bool {
    setting(name).is_some_and(|value| ["1", "true", "yes", "on"].contains(&&*value.to_ascii_lowercase()))
}

/// With `~` and `$NAME` expanded, as a file of settings does not do that.
fn path(name: &str) -> Option<PathBuf> {
    Some(shellexpand::full_with_context_no_errors(&setting(name)?, || setting("HOME"), setting).as_ref().into())
}

fn home() -> Option<PathBuf> {
    let caches = || path("XDG_CACHE_HOME").or_else(|| Some(path("HOME")?.join(".cache")));
    path("HF_HOME").or_else(|| Some(caches()?.join("huggingface")))
}

pub(super) fn cache() -> Option<PathBuf> {
    path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE")).or_else(|| Some(home()?.join("hub")))
}

pub(super) fn token() -> Option<String> {
    let stored = || fs::read_to_string(path("HF_TOKEN_PATH").or_else(|| Some(home()?.join("token")))?).ok();
    let token = setting("HF_TOKEN").or_else(|| setting("HUGGING_FACE_HUB_TOKEN")).or_else(stored)?;
    Some(token.trim().to_owned()).filter(|token| !token.is_empty() && !is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN"))
}

pub(super) fn endpoint() -> String {
    setting("HF_ENDPOINT").unwrap_or("https://huggingface.co".into())
}

pub(super) fn is_offline() -> bool {
    is_on(if setting("HF_HUB_OFFLINE").is_some() { "HF_HUB_OFFLINE" } else { "TRANSFORMERS_OFFLINE" })
}

pub(super) fn stall_time() -> Duration {
    let seconds = setting("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|text| text.trim().parse::<u32>().ok());
    seconds.map_or(STALL_TIME, |seconds| Duration::from_secs(seconds.max(1).into()))
}
