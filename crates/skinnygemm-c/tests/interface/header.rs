//! Generates the header, and checks that the one in `include` is current.
//!
//! `SKINNYGEMM_UPDATE_DOCS=1 cargo test -p skinnygemm-c header` rewrites it.

use std::fs;

use cbindgen::{Builder, Config, DocumentationStyle, Language, Style};
use skinnygemm::DType;
use skinnygemm_c::{TYPE_CODES, sg_dtype};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

const PREFACE: &str = "\
// skinnygemm: the linear layer of LLM inference, y = x W^T, on GPUs and CPUs. SPDX-License-Identifier: Apache-2.0
// This file is generated from the sources of the crate skinnygemm-c.
//
// - Every pointer must be NULL or point to what its type and comment say. A NULL that is not allowed gives a status.
// - A struct that starts with `struct_size` may grow. Fill it with zeros, set that field, and then those that you need.
// - Structs, shapes and strings are read during the call. The memory of a tensor or a weight must last until the work
//   that was queued has finished.
// - A scale that is one f32 on the CPU, with no dimensions, is read during the call as a number, wherever x is.
// - A call that is refused leaves its tensors untouched, and NULL where it would have put a handle.
// - Any thread may call any function.";

const LITERAL: &str = "
#ifdef __cplusplus
#define SG_DTYPE(code, bits) (sg_dtype{code, bits, 1})
#else
#define SG_DTYPE(code, bits) ((sg_dtype){code, bits, 1})
#endif

// The values of an `sg_dtype`. The last three are not DLPack's: each element is the low four bits of a byte.
";

fn generated() -> String {
    let type_macro = |(dtype, _): (DType, u8)| {
        let sg_dtype { code, bits, .. } = dtype.into();
        format!("#define SG_{} SG_DTYPE({code}, {bits})", dtype.to_string().to_uppercase())
    };
    let mut config = Config::default();
    (config.language, config.style, config.documentation_style) = (Language::C, Style::Both, DocumentationStyle::C99);
    (config.cpp_compat, config.usize_is_size_t, config.no_includes, config.line_length) = (true, true, true, 120);
    config.sys_includes = vec!["stddef.h".into(), "stdint.h".into()];
    config.include_guard = Some("SKINNYGEMM_H".into());
    config.header = Some(PREFACE.into());
    config.after_includes = Some(LITERAL.to_owned() + &TYPE_CODES.map(type_macro).join("\n"));
    let mut text = Vec::new();
    Builder::new().with_config(config).with_src(format!("{ROOT}/src/lib.rs")).generate().unwrap().write(&mut text);
    String::from_utf8(text).unwrap()
}

#[test]
fn the_header_is_current() {
    let path = format!("{ROOT}/include/skinnygemm.h");
    if std::env::var_os("SKINNYGEMM_UPDATE_DOCS").is_some() {
        fs::write(&path, generated()).unwrap();
    }
    assert!(fs::read_to_string(&path).unwrap() == generated(), "{path} is out of date; see this file's first lines");
}

#[test]
fn every_type_has_a_description_of_its_own() {
    for dtype in DType::all() {
        assert_eq!(DType::all().filter(|&other| sg_dtype::from(other) == dtype.into()).count(), 1, "{dtype}");
    }
}
