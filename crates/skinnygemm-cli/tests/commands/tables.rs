//! Tuning tables and lists of shapes: writing them, reading them as people save them, and explaining their rows.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::Stdio;

use serde_json::{Value, json};

use crate::{command, folder_with, json_of, refused, rows, run};

const TABLE_V1: &str = include_str!("../../../../fixtures/tuned-v1.csv");
const TILE_TABLE_V1: &str = include_str!("../../../../fixtures/tuned-v1-tile.csv");
const RECORD_V1: &str = include_str!("../../../../fixtures/recorded-v1.csv");
const AITER: &str = "M,N,K,bias,dtype,outdtype,scaleAB,bpreshuffle\n\
    4,32,8192,False,torch.bfloat16,torch.float32,False,False\n\
    128,768,4096,True,torch.float8_e4m3fnuz,torch.bfloat16,True,False\n\
    16,7424,8192,False,torch.float16,torch.float16,False,True\n";

/// The same file as people and spreadsheets save it.
fn variants(clean: &str) -> Vec<Vec<u8>> {
    let lines = |change: &dyn Fn(&str) -> String| clean.lines().map(|line| change(line) + "\n").collect::<String>();
    let (header, body) = clean.split_once('\n').unwrap();
    let texts = [
        clean.into(),
        format!("\u{feff}{}", clean.replace('\n', "\r\n")),
        clean.trim_end().replace('\n', "\r"),
        format!("sep=;\n{}", clean.replace(',', ";").replace("False", "FALSCH").replace("True", "WAHR")),
        clean.to_uppercase(),
        lines(&|line| line.rsplit(',').collect::<Vec<_>>().join(" , ")),
        lines(&|line| format!("\"{}\",,", line.replace(',', "\",\"")))
            .replace("\"4096\"", "\"4,096\"")
            .replace("\"8192\"", "8192.0"),
        format!("Shapes, of N and K\n,,,\n{header}\n\n# a remark\n,,,,\n{body}\n{header}\n"),
    ];
    let utf16 = format!("\u{feff}{}", clean.replace(',', "\t")).encode_utf16().flat_map(u16::to_le_bytes).collect();
    texts.into_iter().map(String::into_bytes).chain([utf16]).collect()
}

fn columns(result: &Value, names: &[&str]) -> Value {
    rows(result).map(|row| names.iter().map(|name| row[name].clone()).collect::<Value>()).collect()
}

fn explained(arguments: &str, table: &[u8]) -> Value {
    let folder = folder_with(&[("t.csv", table.into())]);
    json_of(&run(&format!("explain {arguments} --json"), folder.path(), &[("SKINNYGEMM_TUNED", "t.csv")]))
}

#[test]
fn lists_of_shapes_read_the_same_however_they_were_saved() {
    let of_aiter = json!([
        [4, 32, 8192, "bf16", "f32", "bf16", "borrowed"],
        [128, 768, 4096, "e4m3fnuz", "bf16", "e4m3fnuz", "borrowed+bias+scales"],
        [16, 7424, 8192, "f16", "f16", "f16", "none"],
    ]);
    let recorded = json!([
        [1, 4096, 4096, "bf16", "bf16", "int4-g128-sbf16", "none"],
        [7, 512, 8192, "i8", "f32", "int8", "borrowed+bias+x-g128"],
    ]);
    for (clean, expected) in [(AITER, of_aiter), (RECORD_V1, recorded)] {
        for (i, bytes) in variants(clean).into_iter().enumerate() {
            let result =
                json_of(&run("explain --shapes s --target sm_90a --json", folder_with(&[("s", bytes)]).path(), &[]));
            assert_eq!(
                columns(&result, &["m", "n", "k", "dtype", "out_dtype", "format", "options"]),
                expected,
                "variant {i}"
            );
        }
    }
}

#[test]
fn an_option_replaces_the_column_of_a_list() {
    let folder = folder_with(&[("s.csv", AITER.into())]);
    let result = json_of(&run("explain s.csv --m 2 --format int4 --json", folder.path(), &[]));
    assert_eq!(columns(&result, &["m", "format", "options"])[1], json!([2, "int4-g128-sbf16", "bias+scales"]));
}

#[test]
fn a_table_reads_the_same_however_it_was_saved() {
    for (i, bytes) in variants(TABLE_V1).iter().enumerate() {
        let result = explained("--m 1,4,9 --n 4096 --k 4096 --target sm_90a", bytes);
        assert_eq!(columns(&result, &["source"]), json!([["table"], ["rule"], ["rule"]]), "variant {i}");
        assert_eq!(
            result["rows"][0]["config"],
            json!({ "strips": 2, "warps": 4, "depth": 2, "split": 2, "step": 128, "resident": 0 })
        );
    }
}

#[test]
fn the_tile_rows_of_version_1_select_the_same_configurations() {
    let tile = |[specialized, tokens, warps, strips, split, blocks_per_sm, rounds]: [u32; 7]| {
        let mut config = json!({
            "specialized": specialized, "tokens": tokens, "warps": warps, "strips": strips, "split": split,
            "blocks_per_sm": blocks_per_sm, "rounds": rounds,
        });
        if specialized == 1 {
            config["teams"] = json!(1);
        }
        config
    };
    let expected = [
        ("--target sm_90a --k 4096 --m 64", tile([1, 64, 8, 1, 1, 2, 1])),
        ("--target sm_90a --k 4096 --m 64 --format int8", tile([1, 32, 4, 2, 2, 1, 0])),
        // These two were on the other `wgmma` kernel, and the next two on `mma.sync`.
        ("--target sm_90a --k 4096 --m 16", tile([1, 16, 4, 2, 3, 2, 0])),
        ("--target sm_90a --k 4096 --m 64 --format q4_k", tile([1, 64, 8, 1, 1, 1, 1])),
        ("--target sm_90a --k 4092 --m 64", tile([0, 32, 4, 1, 1, 1, 1])),
        ("--target sm_89 --k 4096 --m 64", tile([0, 64, 4, 1, 1, 2, 0])),
        ("--target gfx942 --k 4096 --m 64 --dtype f32 --format f32", json!({ "tokens": 16, "split": 2, "f32": 1 })),
    ];
    for (i, bytes) in variants(TILE_TABLE_V1).iter().enumerate() {
        for (arguments, config) in &expected {
            let result = explained(&format!("--n 4096 {arguments}"), bytes);
            assert_eq!(columns(&result, &["source", "config"]), json!([["table", config]]), "variant {i}: {arguments}");
        }
    }
}

#[test]
fn a_row_of_version_2_is_not_migrated() {
    let row = |config| format!("{TABLE_V1}2,sm_90a,132,4096,4096,bf16,bf16,int4,none,64,64,tile,{config}");
    let explain = |config| explained("--target sm_90a --m 64 --n 4096 --k 4096", row(config).as_bytes());
    assert_eq!(explain("fed=1")["rows"][0]["source"], "rule");
    let multistage = &explain("specialized=0 warps=4")["rows"][0];
    assert_eq!([&multistage["source"], &multistage["config"]["specialized"]], [&json!("table"), &json!(0)]);
}

#[test]
fn explain_says_why_a_row_was_not_used() {
    let more = [
        "1,sm_90a,132,4096,4096,bf16,bf16,int4,none,9,16,marlin,",
        "1,sm_90a,132,4096,4096,bf16,bf16,int4,none,17,32,skinny,strips=5",
        "1,sm_90a,132,4096,4096,f32,f32,int4,none,1,1,skinny,",
        "1,sm_90a,114,64,64,bf16,bf16,int4,none,1,1,generic,",
        "1,sm_90a,132,64,128,bf16,bf16,int4,invariant,1,1,skinny,warps=4",
        "1,sm_90a,132,64,256,bf16,bf16,int4,none,1,4,generic,",
        "1,sm_90a,132,64,256,bf16,bf16,int4,none,1,4,rule,",
        "1,sm_90a,132,64,256,bf16,bf16,int4,none,1,64,generic,",
        "1,sm_999,132,64,512,bf16,bf16,int4,none,1,1,generic,",
    ];
    let table = TABLE_V1.to_owned() + &more.join("\n");
    for (arguments, reason) in [
        ("--m 9", "line 4 of \"t.csv\" was not used: unknown kernel \"marlin\""),
        ("--m 17", "\"skinny:strips=5\" is no legal configuration"),
        ("--m 1 --dtype f32", "skinny declines this call: x is f32"),
        ("--m 1 --target sm_89", "is for sm_90a, not sm_89; a card with 132 multiprocessors, not 142"),
        ("--m 1 --options bias", "is for the options none, not bias"),
        ("--m 1 --kernel tile", "the call names a kernel"),
        ("--m 50", "is for M from 17 to 32, not 50"),
        ("--m 1 --n 64 --k 64", "a card with 114 multiprocessors, not 132"),
        ("--m 1 --n 64 --k 128 --options invariant", "batch-invariant"),
        ("--m 2 --n 64 --k 256", "line 10 of \"t.csv\" leaves the choice to the rule"),
        ("--m 9 --n 64 --k 256 --strict", "strict forbids the generic kernel"),
        ("--m 1 --n 64 --k 512", "is for \"sm_999\", not sm_90a"),
        ("--m 1 --n 1 --k 2", "\"t.csv\" has no row for N = 1, K = 2"),
    ] {
        let unless =
            |option, value| if arguments.contains(option) { String::new() } else { format!(" {option} {value}") };
        let arguments = [arguments.into(), unless("--target", "sm_90a"), unless("--n", "4096 --k 4096")].concat();
        let row = &explained(&arguments, table.as_bytes())["rows"][0];
        assert!(row["source"] != "table" && row["tuning"][0].as_str().unwrap().contains(reason), "{arguments}: {row}");
    }
}

#[test]
fn a_broken_file_is_refused_with_its_line_and_cause() {
    let row = |cells: &str| format!("m,n,k,dtype,bias\r\n\r\n1,2,3,f16\r\n{cells}\r\n");
    for (text, cause) in [
        (row("1,4.000,3"), "line 4: n is \"4.000\": it could be 4 or 4000"),
        (row("1,1.43E+04,3"), "line 4: n is \"1.43E+04\": it must be a whole number"),
        (row("#N/A,2,3,f16"), "line 4: m is \"#N/A\""),
        (row(",2,3,f16"), "line 4: m is empty"),
        (row("1,2"), "line 4: k is empty"),
        (row("1,0,3"), "line 4: M, N and K must each be at least 1"),
        (row("1,2,3,torch.quux"), "line 4: dtype is \"torch.quux\": unknown type"),
        (row("1,2,3,int32"), "line 4: linear takes f32"),
        (row("1,2,3,f16,maybe"), "line 4: bias is \"maybe\": it must be True or False"),
        (row("1,4,096,3,f16,True"), "line 4: the cell \"True\" is under no column"),
        (row("k,n,m"), "line 4: it is a header with other columns"),
        (row("<<<<<<< ours"), "line 4: it marks a merge conflict"),
        ("M,N,n,K\n1,2,3,4".into(), "two columns n"),
        ("M,N\n1,2".into(), "line 1: the header has no column k"),
        ("1,2,3".into(), "names the columns n, k"),
        ("m,n,k\n".into(), "no row below its header"),
        ("PK\x03\x04".into(), "workbook"),
        ("version,m,n,k\n2,1,2,3".into(), "line 2: the row has version 2"),
    ] {
        refused("tune --shapes s.csv", folder_with(&[("s.csv", text.into())]).path(), cause);
    }
    let folder = folder_with(&[("t.csv", TABLE_V1.replace(",2,4,", ",4,2,").into()), ("s.csv", AITER.into())]);
    refused("tune -o t.csv", folder.path(), "\"t.csv\": line 3: m_from is 4");
    refused("tune -o s.csv", folder.path(), "the header has no column version");
    refused("explain --shapes /dev/zero", folder.path(), "over the limit of 64 MiB");
    assert_eq!(fs::read_to_string(folder.path().join("s.csv")).unwrap(), AITER);
    let output = run("explain", folder.path(), &[("SKINNYGEMM_TUNED", "gone.csv")]);
    assert!(String::from_utf8_lossy(&output.stderr).contains("SKINNYGEMM_TUNED: \"gone.csv\": No such file"));
}

fn tuned_rows(folder: &Path, arguments: &str) -> Value {
    columns(&json_of(&run(arguments, folder, &[])), &["m_from", "m_to", "skipped"])
}

#[test]
fn tune_goes_on_after_it_was_killed() {
    let (folder, arguments) = (folder_with(&[]), "tune --m 1:7 --n 64 --k 256 --device cpu -o t.csv");
    let mut child = command(arguments, folder.path(), &[]).stdout(Stdio::piped()).spawn().unwrap();
    assert!(BufReader::new(child.stdout.take().unwrap()).lines().any(|line| line.unwrap().starts_with("M=1 ")));
    child.kill().and_then(|()| child.wait()).unwrap();
    let table = || fs::read_to_string(folder.path().join("t.csv")).unwrap();
    let before = table();
    let expected = [(1, 1), (2, 4), (5, 8)]
        .into_iter()
        .zip(2..)
        .map(|((from, to), line)| json!([from, to, line <= before.lines().count()]));
    assert_eq!(tuned_rows(folder.path(), &format!("{arguments} --json")), expected.collect::<Value>());
    assert!(before.lines().count() >= 2 && table().starts_with(&before) && table().lines().count() == 4);
}

#[test]
fn tune_adds_to_a_table_as_it_was_saved() {
    for (i, saved) in variants(TABLE_V1).into_iter().enumerate().filter(|(i, _)| [2, 3, 5, 8].contains(i)) {
        let folder = folder_with(&[("t.csv", saved.clone()), ("s.csv", b"m,n,k,options\n1,16,32,bias+gated".into())]);
        for skipped in [false, true] {
            let arguments = "tune s.csv --kernel generic --device cpu -o t.csv --json";
            assert_eq!(tuned_rows(folder.path(), arguments), json!([[1, 1, skipped]]), "variant {i}");
        }
        assert!(fs::read(folder.path().join("t.csv")).unwrap().starts_with(&saved));
    }
}

#[test]
fn what_is_recorded_is_the_problem_that_was_asked_for() {
    let options = ["none", "borrowed+bias+scales", "row-scales+fused", "gated+x-g32", "invariant"];
    let (folder, arguments) =
        (folder_with(&[]), format!("--m 1 --n 16 --k 64 --format fp8 --options {} --json", options.join(",")));
    json_of(&run(&format!("bench {arguments}"), folder.path(), &[("SKINNYGEMM_RECORD", "recorded")]));
    let [asked, recorded] =
        [&*arguments, "recorded --json"].map(|it| json_of(&run(&format!("explain {it}"), folder.path(), &[])));
    assert_eq!((&recorded, columns(&recorded, &["options"])), (&asked, json!(options.map(|it| [it]))));
}
