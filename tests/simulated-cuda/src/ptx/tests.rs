//! Kernels written for the purpose, with results worked out from the ISA.

use super::{Kernel, Launch};
use crate::Outcome;
use crate::memory::Memory;
use crate::number::Float;

/// Runs `body` in one block. `%at` addresses the thread's own word of 128, which hold 0, 1, 2 and so
/// on but for the last, which was never written. `%cell` addresses its word of shared memory.
fn launch(body: &str, threads: u32, shared: usize) -> Outcome<Vec<u32>> {
    let text = format!(
        ".version 8.0\n.target sm_80\n.address_size 64\n.extern .shared .align 16 .b8 cells[];\n\
         .visible .entry test(.param .u64 words)\n{{\n\
         .reg .b32 %r<16>;\n.reg .b64 %rd<4>;\n.reg .pred %p<2>;\n\
         ld.param.b64 %rd0, [words]; mov.u32 %r0, %tid.x; mul.wide.u32 %rd1, %r0, 4;\n\
         add.s64 %rd2, %rd0, %rd1; mov.b64 %rd3, cells; add.s64 %rd3, %rd3, %rd1;\n\
         {}\nret;\n}}",
        body.replace("%at", "%rd2").replace("%cell", "%rd3")
    );
    let mut memory = Memory::new(0, 512);
    let words = memory.allocate(512).unwrap();
    memory.write(words, &(0..127u32).flat_map(u32::to_le_bytes).collect::<Vec<_>>())?;
    let parameters = words.to_le_bytes().into();
    let launch = Launch { grid: [1; 3], block: [threads, 1, 1], shared, parameters };
    Kernel::new(&text)?.run(&launch, &mut memory, &mut Vec::new())?;
    let bytes = memory.read(words, 4 * threads as usize)?;
    Ok(bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect())
}

fn run(body: &str, threads: u32) -> Vec<u32> {
    launch(body, threads, 1024).unwrap()
}

#[test]
fn what_a_card_does_not_forgive_is_a_fault() {
    for (body, threads, shared, words) in [
        ("frobnicate.b32 %r1, %r0;", 1, 0, "frobnicate"),
        ("add.sideways.s32 %r1, %r0, 1;", 1, 0, "sideways"),
        ("st.global.b32 [%at+512], %r0;", 1, 0, "out of bounds"),
        ("ld.global.b32 %r1, [%at+2];", 1, 0, "misaligned"),
        ("ld.global.v2.b32 {%r1, %r2}, [%at];", 2, 0, "misaligned"),
        ("ld.global.b32 %r1, [%at+508];", 1, 0, "never written"),
        ("ld.shared.b32 %r1, [%cell];", 1, 4, "never written"),
        ("st.shared.b32 [%cell], %r0;", 2, 4, "out of bounds"),
        ("ld.shared.b32 %r1, [%at];", 1, 4, "out of bounds"),
        ("", 1025, 0, "past the limits"),
        ("", 0, 0, "past the limits"),
        ("", 1, (48 << 10) + 1, "past its limit"),
    ] {
        let fault = launch(body, threads, shared).unwrap_err();
        assert!(fault.contains(words), "{body}: {fault}");
    }
}

#[test]
fn threads_that_meet_in_shared_memory_need_a_barrier() {
    let swap = |barrier: &str| {
        format!(
            "st.shared.b32 [%cell], %r0; {barrier} xor.b64 %cell, %cell, 128;\n\
             ld.shared.b32 %r1, [%cell]; st.global.b32 [%at], %r1;"
        )
    };
    assert_eq!(run(&swap("bar.sync 0;"), 64), (0..64).map(|it| it ^ 32).collect::<Vec<_>>());
    for too_weak in ["", "bar.warp.sync -1;"] {
        assert!(launch(&swap(too_weak), 64, 1024).unwrap_err().contains("shared memory"));
    }
    let overwrite = swap("bar.sync 0;") + "xor.b64 %cell, %cell, 128; st.shared.b32 [%cell], %r1;";
    assert!(launch(&overwrite, 64, 1024).unwrap_err().contains("no barrier"));
}

#[test]
fn lanes_that_part_in_a_loop_meet_again_for_a_shuffle() {
    let body = "mov.b32 %r1, 0; mov.b32 %r2, 0;\n\
        $again:\n add.s32 %r1, %r1, %r2; add.s32 %r2, %r2, 1; setp.le.u32 %p0, %r2, %r0; @%p0 bra $again;\n\
        bar.warp.sync -1; shfl.sync.bfly.b32 %r3, %r1, 1, 31, -1; st.global.b32 [%at], %r3;";
    let sums = (0..32).map(|lane| lane ^ 1).map(|other| other * (other + 1) / 2);
    assert_eq!(run(body, 32), sums.collect::<Vec<_>>());
}

#[test]
fn ldmatrix_gives_each_lane_two_neighbours_of_a_row_or_of_a_column() {
    // Element (row, column) of the 8 x 8 matrix is 8 · row + column. Lane n names row n.
    let load = |form: &str| {
        run(
            &format!(
                "mad.lo.s32 %r1, %r0, 131074, 65536; st.shared.b32 [%cell], %r1; bar.sync 0;\n\
                 mad.lo.s64 %cell, %rd1, 3, %cell;\n\
                 ldmatrix.sync.aligned.m8n8.x1{form}.shared.b16 {{%r2}}, [%cell];\n\
                 st.global.b32 [%at], %r2;"
            ),
            32,
        )
    };
    let pairs = |at: fn(u32, u32) -> u32| {
        (0..32)
            .map(|lane| at(lane / 4, lane % 4 * 2) | at(lane / 4, lane % 4 * 2 + 1) << 16)
            .collect::<Vec<_>>()
    };
    assert_eq!(load(""), pairs(|row, column| 8 * row + column));
    assert_eq!(load(".trans"), pairs(|row, column| 8 * column + row));
}

#[test]
fn mma_takes_its_fragments_in_the_order_of_the_isa() {
    // Every lane has the same registers, so A is constant on each of its quarters and B on each half.
    let twice = |value: f32| Float::F16.nearest(value.into()) * 0x1_0001;
    let [a, b] =
        [&[1.0, 2.0, 4.0, 8.0][..], &[1.0, 16.0]].map(|values| values.iter().map(|&it| twice(it)));
    let fill: String =
        a.chain(b).zip(1..).map(|(it, r)| format!("mov.b32 %r{r}, {it};\n")).collect();
    // The registers of A go down and then across: the upper rows have the first and the third.
    for (register, sum) in [(8, 8.0 * (1.0 + 4.0 * 16.0)), (10, 8.0f32 * (2.0 + 8.0 * 16.0))] {
        let body = format!(
            "{fill} mov.b32 %r7, 0;\n\
             mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {{%r8, %r9, %r10, %r11}},\n\
             {{%r1, %r2, %r3, %r4}}, {{%r5, %r6}}, {{%r7, %r7, %r7, %r7}};\n\
             st.global.b32 [%at], %r{register};"
        );
        assert_eq!(run(&body, 32), [sum.to_bits(); 32]);
        assert!(launch(&body, 16, 0).is_err(), "half a warp cannot multiply");
    }
}
