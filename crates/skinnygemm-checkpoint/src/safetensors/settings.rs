//! Finds what a model's JSON files say about its quantization, and refuses what cannot be read.

use crate::error::{Error, Result, quote};
use crate::files::Home;
use crate::json::{self, Object};
use crate::tensor::Tensor;

const SIDE_FILES: [&str; 4] =
    ["quantize_config.json", "quant_config.json", "quantization_config.json", "hf_quant_config.json"];
/// The keys that two files must agree on.
const DECISIVE: [&str; 5] = ["checkpoint_format", "format", "version", "bits", "group_size"];

const METHODS: &str = "gptq, awq, compressed-tensors, fp8, fbgemm_fp8, modelopt, mxfp4, auto-round and skinnygemm";
const COMPRESSED_FORMATS: [&str; 9] = [
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "mixed-precision",
    "dense",
];
const MODELOPT_ALGORITHMS: [&str; 8] = [
    "fp8",
    "fp8_per_channel_per_token",
    "fp8_pb_wo",
    "mxfp8",
    "nvfp4",
    "w4a16_nvfp4",
    "w4a8_nvfp4_fp8",
    "mixed_precision",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Method {
    /// Version 1 stores each zero point minus one.
    Gptq {
        is_v1: bool,
    },
    Awq,
    CompressedTensors,
    ModelOpt,
    /// FP8 or MXFP4, whose tensors say the rest.
    Floats,
    /// Our own saved weights, each of which says what it is.
    Saved,
}

#[derive(Default)]
pub(super) struct Settings {
    pub method: Option<Method>,
    pub keys: Object,
}

fn merged(config: Option<&Object>, home: &Home, has_codes: bool) -> Result<Option<Object>> {
    let within = |config: &Object| config.object("quantization_config").or_else(|| config.object("compression_config"));
    let mut all = config.and_then(|config| within(config).or_else(|| within(&config.object("text_config")?)));
    for name in SIDE_FILES.into_iter().filter(|_| has_codes) {
        let Some(side) = home.file(name)?.map(|path| Object::read(&path)).transpose()? else { continue };
        let side = side.object("quantization").or_else(|| within(&side)).unwrap_or(side);
        let Some(all) = &mut all else {
            all = Some(side);
            continue;
        };
        for key in DECISIVE {
            if let Some((own, other)) = all.word(key).zip(side.word(key)).filter(|(own, other)| own != other) {
                let (own, other, path) = (quote(&own), quote(&other), &side.path);
                return Err(
                    all.error(format_args!("{key} is {own}, but {path:?} says {other}; correct the one that is wrong"))
                );
            }
        }
        all.add_missing(side);
    }
    Ok(all)
}

/// Files from before `quant_method` are known by their other keys.
fn method_name(keys: &Object) -> Option<String> {
    let signs = [
        ("quant_algo", "modelopt"),
        ("config_groups", "compressed-tensors"),
        ("w_bit", "awq"),
        ("zero_point", "awq"),
        ("bits", "gptq"),
    ];
    let by_keys = || signs.into_iter().find(|(key, _)| keys.get(key).is_some()).map(|it| it.1.into());
    keys.word("quant_method").or_else(|| keys.word("method")).or_else(by_keys)
}

/// The first of `names` that is there must be one of `known`. The first of those is the default.
fn layout(keys: &Object, names: &[&str], known: &[&'static str]) -> Result<&'static str, String> {
    let Some((name, word)) = names.iter().find_map(|name| Some((name, keys.word(name)?))) else { return Ok(known[0]) };
    let found = known.iter().copied().find(|it| it.replace('_', "-") == word.replace('_', "-"));
    found.ok_or_else(|| {
        format!("its {name} is {}, an unknown layout; those that can be read are {}", quote(&word), known.join(", "))
    })
}

fn check_compressed(keys: &Object) -> Result<(), String> {
    let groups = keys.object("config_groups").map(|groups| groups.objects()).unwrap_or_default();
    groups.iter().chain([keys]).try_for_each(|group| layout(group, &["format"], &COMPRESSED_FORMATS).map(drop))?;
    keys.object("sparsity_config").map_or(Ok(""), |sparsity| layout(&sparsity, &["format"], &["dense"]))?;
    // A transform that is folded into the weights needs nothing at run time.
    let transforms = keys.object("transform_config").and_then(|it| it.object("config_groups")).map(|it| it.objects());
    let mut uses = transforms.iter().flatten().filter_map(|transform| transform.get("apply")?.as_array()).flatten();
    match uses.find(|it| !it["location"].as_str().is_some_and(|location| location.starts_with("weight"))) {
        Some(online) => {
            Err(format!("it needs a transform of activations, {}, which is an unknown layout", json::show(online)))
        }
        None => Ok(()),
    }
}

fn method(keys: &Object) -> Result<Method, String> {
    let name =
        method_name(keys).ok_or_else(|| format!("it names no quant_method; those that can be read are {METHODS}"))?;
    Ok(match &*name.replace('_', "-") {
        "gptq" => {
            layout(keys, &["is_marlin_format"], &["false"])?;
            layout(keys, &["pack_dtype"], &["int32", "torch.int32"])?;
            Method::Gptq { is_v1: layout(keys, &["checkpoint_format", "format"], &["gptq", "gptq_v2"])? == "gptq" }
        }
        "awq" => {
            layout(keys, &["version", "checkpoint_format", "format"], &["gemm"])?;
            if keys.word("backend").is_some_and(|backend| backend.replace('_', "-") == "llm-awq") {
                return Err("its backend is \"llm-awq\", an unknown layout; AWQ's version gemm can be read".into());
            }
            Method::Awq
        }
        "auto-round" | "intel/auto-round" => {
            match layout(keys, &["packing_format", "backend"], &["auto_round:auto_gptq", "auto_round:auto_awq"])? {
                "auto_round:auto_awq" => Method::Awq,
                _ => Method::Gptq { is_v1: true },
            }
        }
        "compressed-tensors" | "sparseml" => check_compressed(keys).map(|()| Method::CompressedTensors)?,
        "modelopt" | "modelopt-fp4" => layout(keys, &["quant_algo"], &MODELOPT_ALGORITHMS).map(|_| Method::ModelOpt)?,
        "fp8" | "fbgemm-fp8" | "mxfp4" | "mxfp8" => {
            // GPTQModel stores what divides under the name that multiplies elsewhere.
            layout(keys, &["weight_scale_semantics"], &["direct"])?;
            Method::Floats
        }
        "skinnygemm" => Method::Saved,
        _ => {
            return Err(format!(
                "its quant_method is {}, an unknown method; those that can be read are {METHODS}",
                quote(&name)
            ));
        }
    })
}

impl Settings {
    /// `codes` is a tensor that looks quantized, and `any` the one to name in an error otherwise.
    pub(super) fn find(
        config: Option<&Object>,
        home: &Home,
        codes: Option<&Tensor>,
        any: Option<&Tensor>,
    ) -> Result<Self> {
        let Some(keys) = merged(config, home, codes.is_some())? else { return Ok(Self::default()) };
        match (method(&keys), codes.or(any)) {
            (Ok(method), _) => Ok(Self { method: Some(method), keys }),
            (Err(cause), Some(tensor)) => {
                Err(tensor.error(format_args!("it cannot be read because of {:?}: {cause}", keys.path)))
            }
            (Err(cause), None) => Err(Error::new(&keys.path, cause)),
        }
    }
}
