//! From a file, a folder or a hub id to the files of a model.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path, PathBuf};
use std::sync::Mutex;

use crate::error::{Error, Result, quote};
use crate::json::{self, Room};
use crate::mapped::Mapped;

const INDEX: &str = "model.safetensors.index.json";
const SINGLE: &str = "model.safetensors";
const EXTENSIONS: [&str; 3] = ["safetensors", "gguf", "onnx"];

enum Place {
    Folder(PathBuf),
    /// A folder of a model on the hub.
    #[cfg(feature = "hub")]
    Hub(crate::hub::Model, PathBuf),
    Nowhere,
}

/// Where the other files of a model are.
pub(crate) struct Home {
    place: Place,
    /// Those that have been found.
    found: Mutex<BTreeSet<PathBuf>>,
}

/// Each file, with the tensors that an index says it has.
pub(crate) type Shards = BTreeMap<PathBuf, Vec<String>>;

pub(crate) enum Container {
    Safetensors(Shards),
    Gguf(PathBuf),
    Onnx(PathBuf),
}

/// Whether a path from a file stays within the folder that it starts from, links aside.
pub(crate) fn stays_inside(name: &str) -> bool {
    !name.is_empty()
        && Path::new(name).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
}

fn has_extension(path: &Path, wanted: &str) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case(wanted))
}

/// macOS leaves a hidden "._" twin beside each file that it copies.
fn visible_files(folder: &Path) -> Result<BTreeSet<PathBuf>> {
    let entries = folder.read_dir().map_err(|cause| Error::new(folder, cause))?.flatten();
    Ok(entries
        .filter(|entry| !entry.file_name().to_string_lossy().starts_with('.'))
        .map(|entry| entry.path())
        .collect())
}

/// For `model-00002-of-00003.gguf`, the names of all three.
pub(crate) fn numbered_names(path: &Path) -> Option<impl Iterator<Item = String>> {
    let (stem, extension) = (path.file_stem()?.to_str()?, path.extension()?.to_str()?);
    let (rest, count) = stem.rsplit_once("-of-")?;
    let (start, number) = rest.rsplit_once('-').filter(|it| it.1.len() == 5 && count.len() == 5)?;
    let numbers = 1..=number.parse::<u32>().and(count.parse::<u32>()).ok()?;
    Some(numbers.map(move |number| format!("{start}-{number:05}-of-{count}.{extension}")))
}

impl Home {
    fn new(place: Place) -> Self {
        Self { place, found: Mutex::default() }
    }

    pub(crate) fn nowhere() -> Self {
        Self::new(Place::Nowhere)
    }

    fn of(file: &Path) -> Self {
        Self::new(Place::Folder(file.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(Path::new(".")).into()))
    }

    fn note(&self, file: &Path) {
        self.found.lock().expect("no holder panics").insert(file.into());
    }

    pub(crate) fn files(&self) -> Vec<PathBuf> {
        self.found.lock().expect("no holder panics").iter().cloned().collect()
    }

    /// `name` stays inside. In a folder, its letter case counts only between twins. A broken link is found, and fails
    /// later.
    pub(crate) fn file(&self, name: &str) -> Result<Option<PathBuf>> {
        let found = match &self.place {
            Place::Folder(folder) if folder.join(name).symlink_metadata().is_ok() => Some(folder.join(name)),
            Place::Folder(folder) => {
                let mut files = visible_files(folder).unwrap_or_default().into_iter();
                files.find(|path| path.file_name().is_some_and(|it| it.eq_ignore_ascii_case(name)))
            }
            #[cfg(feature = "hub")]
            Place::Hub(model, folder) => model.file(&folder.join(name).to_string_lossy())?,
            Place::Nowhere => None,
        };
        Ok(found.inspect(|file| self.note(file)))
    }

    /// The same for a file that most models lack. If the hub cannot be asked, its cache has the last word.
    pub(crate) fn rare_file(&self, name: &str) -> Result<Option<PathBuf>> {
        match &self.place {
            #[cfg(feature = "hub")]
            Place::Hub(model, folder) => {
                Ok(model.rare_file(&folder.join(name).to_string_lossy())?.inspect(|file| self.note(file)))
            }
            _ => self.file(name),
        }
    }

    /// The file that transformers starts from: the one that the config names, else the single one, else the index.
    fn first_file(&self) -> Result<Option<PathBuf>> {
        let config = self.rare_file("config.json")?.map(|path| json::Object::read(&path, &mut Room::for_configs()));
        let config = config.and_then(Result::ok).unwrap_or_default();
        if let Some(named) = config.get("transformers_weights") {
            let found = named.as_str().filter(|name| stays_inside(name)).map(|name| self.file(name)).transpose()?;
            let missing = || config.error(format_args!("its transformers_weights, {}, is missing", json::show(named)));
            return found.flatten().ok_or_else(missing).map(Some);
        }
        self.rare_file(SINGLE)?.map_or_else(|| self.file(INDEX), |single| Ok(Some(single)))
    }

    fn indexed(&self, index: &Path) -> Result<Container> {
        let object = json::Object::read(index, &mut Room::for_an_index())?;
        let map = object.object("weight_map").ok_or_else(|| Error::new(index, "it has no weight_map"))?;
        let mut names = BTreeMap::<_, Vec<_>>::new();
        for (tensor, shard) in map.entries() {
            let outside = || {
                Error::in_tensor(
                    index,
                    tensor,
                    format_args!("its shard is {}, which is no file in the model's folder", json::show(shard)),
                )
            };
            names
                .entry(shard.as_str().filter(|name| stays_inside(name)).ok_or_else(outside)?)
                .or_default()
                .push(tensor.into());
        }
        let mut shards = Shards::new();
        for (name, tensors) in names {
            let tensors: Vec<String> = tensors;
            let missing = || Error::in_tensor(index, &tensors[0], format_args!("its shard {} is missing", quote(name)));
            shards
                .entry(self.file(name)?.filter(|path| path.exists()).ok_or_else(missing)?)
                .or_default()
                .extend(tensors);
        }
        Ok(Container::Safetensors(shards))
    }

    fn container(&self, file: PathBuf) -> Result<Container> {
        self.note(&file);
        Ok(match () {
            _ if has_extension(&file, "json") => self.indexed(&file)?,
            _ if has_extension(&file, "onnx") => Container::Onnx(file),
            _ if has_extension(&file, "gguf") || Mapped::open(&file)?.bytes().starts_with(b"GGUF") => {
                Container::Gguf(file)
            }
            _ => Container::Safetensors([(file, Vec::new())].into()),
        })
    }
}

fn in_folder(folder: &Path, home: &Home) -> Result<Container> {
    if let Some(file) = home.first_file()? {
        return home.container(file);
    }
    let files = visible_files(folder)?;
    let of_kind = |extension| files.iter().filter(|path| has_extension(path, extension)).cloned().collect::<Vec<_>>();
    let [shards, mut ggufs, onnxs] = EXTENSIONS.map(of_kind);
    if !shards.is_empty() {
        shards.iter().for_each(|shard| home.note(shard));
        let names = shards.iter().filter_map(|shard| numbered_names(shard)).take(1);
        let missing = names.flatten().find(|name| !folder.join(name).exists());
        return match missing {
            Some(name) => Err(Error::new(folder, format_args!("the shard {} is missing", quote(&name)))),
            None => Ok(Container::Safetensors(shards.into_iter().map(|shard| (shard, Vec::new())).collect())),
        };
    }
    ggufs.dedup_by_key(|path| {
        numbered_names(path).and_then(|mut names| names.next()).map_or(path.clone(), PathBuf::from)
    });
    match &[ggufs, onnxs].concat()[..] {
        [] => Err(Error::new(folder, "the folder has no .safetensors file, and no .gguf or .onnx file")),
        [file] => home.container(file.clone()),
        [first, second, ..] => {
            Err(Error::new(folder, format_args!("it has several models, such as {first:?} and {second:?}; name one")))
        }
    }
}

/// `owner/name` and perhaps a file of it, unless it reads like a mistyped path.
fn as_hub_id(model: &Path) -> Option<(&str, Option<&str>)> {
    let text = model.to_str()?;
    let (id, file) = text.split_once(':').map_or((text, None), |(id, file)| (id, Some(file)));
    let (owner, name) = id.split_once('/')?;
    let plain = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
    };
    let is_file = EXTENSIONS.iter().chain(&["json", "bin"]).any(|extension| has_extension(Path::new(id), extension));
    (plain(owner) && plain(name) && !is_file && file.is_none_or(stays_inside)).then_some((id, file))
}

#[cfg(feature = "hub")]
fn on_hub(id: &str, file: Option<&str>) -> Result<(Home, Container)> {
    let (model, path) = (crate::hub::Model::new(id)?, Path::new(file.unwrap_or_default()));
    let lacking =
        model.lacks(&file.map_or("safetensors model".into(), |name| format!("file {} in a model", quote(name))));
    let home = Home::new(Place::Hub(model, path.parent().unwrap_or(Path::new("")).into()));
    let found = path.file_name().map_or_else(|| home.first_file(), |name| home.file(&name.to_string_lossy()))?;
    home.container(found.ok_or(lacking)?).map(|container| (home, container))
}

#[cfg(not(feature = "hub"))]
fn on_hub(id: &str, _: Option<&str>) -> Result<(Home, Container)> {
    Err(Error::new(id, "no such file or folder, and this build cannot fetch from the hub"))
}

pub(crate) fn find(model: &Path) -> Result<(Home, Container)> {
    match (model.metadata(), as_hub_id(model)) {
        (Ok(it), _) if it.is_dir() => {
            let home = Home::new(Place::Folder(model.into()));
            in_folder(model, &home).map(|container| (home, container))
        }
        (Ok(_), _) => {
            let home = Home::of(model);
            home.container(model.into()).map(|container| (home, container))
        }
        (Err(_), Some((id, file))) => on_hub(id, file),
        (Err(cause), None) => Err(Error::new(
            model,
            format_args!("{cause}; give a safetensors, GGUF or ONNX file, a folder, or a hub id such as owner/name"),
        )),
    }
}
