//! Reads the main loop of an AMD kernel from its disassembly.

use std::collections::VecDeque;

const CROSSING_LANES: [&str; 8] =
    ["permute", "permlane", "swizzle", "dpp", "readlane", "readfirstlane", "writelane", "quad_perm"];
/// Registers move to scratch memory, or on CDNA to the second half of the file.
const SPILLING: [&str; 3] = ["scratch_", "buffer_", "accvgpr"];

/// The loop that multiplies, and has no branch but its own.
pub struct MainLoop<'a>(Vec<&'a str>);

fn is_matrix(instruction: &str) -> bool {
    instruction.starts_with("v_mfma") || instruction.starts_with("v_wmma")
}

fn name_of(instruction: &str) -> &str {
    instruction.split_whitespace().next().unwrap_or_default()
}

/// What each lane gets from a load or a read of LDS, at one address.
fn lane_bytes(instruction: &str) -> usize {
    let widths = [("x4", 16), ("b128", 16), ("x3", 12), ("b96", 12), ("x2", 8), ("b64", 8), ("dword", 4), ("b32", 4)];
    widths.into_iter().find(|width| name_of(instruction).ends_with(width.0)).map_or(2, |width| width.1)
}

/// How many loads may still be in flight after it, if it waits for any.
fn loads_left(instruction: &str) -> Option<usize> {
    let hexadecimal = |text: &str| usize::from_str_radix(text.trim().trim_start_matches("0x"), 16).ok();
    match instruction.split_once(' ')? {
        ("s_waitcnt", counts) => counts.split_once("vmcnt(")?.1.split_once(')')?.0.parse().ok(),
        ("s_wait_loadcnt", count) => hexadecimal(count),
        ("s_wait_loadcnt_dscnt", counts) => hexadecimal(counts).map(|both| both >> 8),
        _ => None,
    }
}

impl<'a> MainLoop<'a> {
    /// `llvm-objdump` follows each instruction with `// address: bytes`, and a branch also with `<symbol+offset>`.
    pub fn of(disassembly: &'a str) -> Result<Self, String> {
        let number = |text: &str| u64::from_str_radix(text.trim(), 16).ok();
        let parsed = |line: &'a str| {
            let (instruction, rest) = line.split_once("//")?;
            let target = rest.split_once("+0x").and_then(|it| number(it.1.trim_end_matches('>')));
            Some((number(rest.split_once(':')?.0)?, instruction.trim(), target))
        };
        let all = Vec::from_iter(disassembly.lines().filter_map(parsed));
        let bodies = all.iter().filter(|it| it.1.contains("branch")).filter_map(|&(end, _, target)| {
            let within = all[0].0 + target?..=end;
            Some(Vec::from_iter(all.iter().filter(|it| within.contains(&it.0)).map(|it| it.1)))
        });
        let mut straight = bodies.map(Self).filter(|body| body.count(|it| it.contains("branch")) == 1);
        straight.find(Self::multiplies).ok_or_else(|| "each loop that multiplies branches".into())
    }

    /// In the f32 kernel, only the main loop has both multiply-adds and a barrier.
    fn multiplies(&self) -> bool {
        self.matrix_instructions() > 0 || ["fma", "s_barrier"].iter().all(|word| self.count(|it| it.contains(word)) > 0)
    }

    fn count(&self, is_counted: impl Fn(&str) -> bool) -> usize {
        self.0.iter().filter(|it| is_counted(it)).count()
    }

    pub fn matrix_instructions(&self) -> usize {
        self.count(is_matrix)
    }

    /// Without the matrix instructions.
    pub fn vector_instructions(&self) -> usize {
        self.count(|it| it.starts_with("v_")) - self.matrix_instructions()
    }

    /// What a lane of gfx942 loads of the weight's elements: it goes past the caches, and no scale has 8 bytes.
    fn streamed_bytes(instruction: &str) -> usize {
        let bytes = lane_bytes(instruction);
        if instruction.starts_with("global_load") && instruction.ends_with(" nt") && bytes >= 8 { bytes } else { 0 }
    }

    /// Those bytes of one turn.
    pub fn lane_weight_bytes(&self) -> usize {
        self.0.iter().map(|it| Self::streamed_bytes(it)).sum()
    }

    /// Those that are in flight when the loop has just asked for more, once it runs steadily. Loads return in order.
    pub fn lane_bytes_in_flight(&self) -> usize {
        let (mut in_flight, mut most) = (VecDeque::new(), 0);
        for &instruction in self.0.iter().chain(&self.0) {
            if instruction.starts_with("global_load") {
                in_flight.push_back(Self::streamed_bytes(instruction));
                most = most.max(in_flight.iter().sum());
            }
            in_flight.drain(..loads_left(instruction).map_or(0, |left| in_flight.len().saturating_sub(left)));
        }
        most
    }

    /// Names an instruction that no main loop should have.
    pub fn check(&self, reads_scales: bool) -> Result<(), String> {
        if self.count(|it| it.starts_with("global_load")) == 0 || self.count(|it| loads_left(it).is_some()) == 0 {
            return Err("the main loop has no load, or no wait that is understood".into());
        }
        for &instruction in &self.0 {
            let has = |words: &[&str]| words.iter().any(|word| instruction.contains(word));
            let reads_lds = instruction.starts_with("ds_read") || instruction.starts_with("ds_load");
            let faults = [
                (loads_left(instruction) == Some(0), "waits for a load before it has issued the next"),
                (has(&CROSSING_LANES), "crosses lanes"),
                (has(&SPILLING), "spills"),
                (reads_lds && lane_bytes(instruction) < 8 && !reads_scales, "reads fewer than 8 bytes of LDS"),
            ];
            if let Some((_, fault)) = faults.iter().find(|fault| fault.0) {
                return Err(format!("the main loop {fault}: {instruction}"));
            }
        }
        Ok(())
    }
}

/// A sound loop passes, with the right counts, and each planted fault is named.
pub fn catches_planted_faults() -> Result<(), String> {
    let listing = |planted: &str| {
        let load = "global_load_dwordx4 v[0:3], v8, s[0:1] nt";
        let body =
            ["s_nop 0", "s_waitcnt vmcnt(1)", planted, "v_mfma_f32_16x16x16_bf16", load, "s_waitcnt vmcnt(1)", load];
        let lines = body.iter().enumerate().map(|(i, text)| format!("\t{text} // {:012X}: 00\n", 0x1000 + 8 * i));
        lines.collect::<String>() + "\ts_cbranch_scc1 65000 // 000000001040: 00 <kernel+0x8>\n"
    };
    let text = listing("v_perm_b32 v0, v1, v2, s3");
    let sound = MainLoop::of(&text)?;
    sound.check(false)?;
    let counts = [sound.matrix_instructions(), sound.vector_instructions(), sound.lane_weight_bytes()];
    assert_eq!((counts, sound.lane_bytes_in_flight()), ([1, 1, 32], 32));
    for (planted, fault) in [
        ("s_waitcnt vmcnt(0) lgkmcnt(1)", "waits"),
        ("s_wait_loadcnt 0x0", "waits"),
        ("s_wait_loadcnt_dscnt 0x3", "waits"),
        ("ds_bpermute_b32 v0, v1, v2", "crosses"),
        ("v_mov_b32_dpp v0, v1 row_shr:1", "crosses"),
        ("v_permlanex16_b32 v0, v1, s0, s1", "crosses"),
        ("scratch_load_dword v0, off, off", "spills"),
        ("ds_read2_b32 v[0:1], v2 offset1:1", "fewer"),
        ("ds_load_u16 v0, v1", "fewer"),
        ("s_cbranch_execz 4", "branches"),
    ] {
        let found = MainLoop::of(&listing(planted)).and_then(|it| it.check(false));
        assert!(found.as_ref().is_err_and(|it| it.contains(fault)), "{planted}: {found:?}");
    }
    Ok(())
}
