use super::{Codes, available};

fn words(codes: &[i8]) -> Vec<i32> {
    codes.as_chunks::<4>().0.iter().map(|&four| bytemuck::cast(four)).collect()
}

/// Checks every kernel that this CPU has, and not only its best.
fn check(lhs: &[i8], rhs: &[i8], depth: usize) {
    let dot = |a: &[i8], b: &[i8]| -> i64 {
        a.iter().zip(b).map(|(&a, &b)| i64::from(a) * i64::from(b)).sum()
    };
    let expected: Vec<Vec<i64>> =
        lhs.chunks(depth).map(|a| rhs.chunks(depth).map(|b| dot(a, b)).collect()).collect();
    let operands = [words(lhs), words(rhs)];
    let [lhs, rhs] = operands.each_ref().map(|words| Codes { words, pitch: depth / 4 });
    for kernel in available() {
        let mut rows = vec![Vec::new(); lhs.count()];
        kernel.multiply(lhs, rhs, &mut |row, sums| {
            rows[row].extend(sums.iter().map(|&sum| i64::from(sum)))
        });
        assert!(rows == expected, "{}: {} x {depth} x {}", kernel.name(), lhs.count(), rhs.count());
    }
}

#[test]
fn every_instruction_set_is_exact_across_the_edges_of_its_tiles() {
    let noise = |len: usize, seed: u32| -> Vec<i8> {
        (0..len as u32).map(|i| ((i ^ seed).wrapping_mul(0x9e37_79b9) >> 19) as i8).collect()
    };
    for [rows, depth, columns] in [[1, 64, 1], [3, 1088, 70], [4, 64, 9], [13, 2112, 131]] {
        check(&noise(rows * depth, 1), &noise(columns * depth, 0xffff), depth);
    }
}

#[test]
fn every_instruction_set_is_exact_for_extreme_codes_at_the_greatest_depth() {
    let depth = 131_008;
    let rows =
        [[-128, -128], [127, 127], [-128, 127], [-127, -127]].map(|pair| pair.repeat(depth / 2));
    check(&rows.concat(), &rows.concat(), depth);
    check(&rows[..2].concat(), &rows.concat(), depth);
}
