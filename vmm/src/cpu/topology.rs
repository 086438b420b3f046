//! Rewrites the CPUID leaves in which KVM passes on the host's topology, to describe one package of
//! single-threaded cores with a shared last-level cache. A vCPU's index is its APIC id.

use kvm_bindings::{KVM_CPUID_FLAG_SIGNIFCANT_INDEX, kvm_cpuid_entry2};

/// The two leaves that list the levels of the topology, one per subleaf.
const LEVEL_LEAVES: [u32; 2] = [0xb, 0x1f];

pub fn describe(leaves: &mut Vec<kvm_cpuid_entry2>, amd: bool, id: u32, cores: u32) {
    let ids = cores.next_power_of_two();
    let id_bits = ids.ilog2();
    // Intel's fields count the ids that are set aside, and AMD's the cores that exist.
    let span = if amd { cores } else { ids };

    for leaf in leaves.iter_mut() {
        match leaf.function {
            1 => {
                set_field(&mut leaf.ebx, 24, 8, id);
                set_field(&mut leaf.ebx, 16, 8, span);
                // HTT, which only says that the count above is valid.
                set_field(&mut leaf.edx, 28, 1, (cores > 1).into());
            }
            // Caches, up to the first of type 0.
            4 | 0x8000_001d if leaf.eax & 0x1f != 0 => {
                let level = leaf.eax >> 5 & 7;
                set_field(&mut leaf.eax, 14, 12, if level >= 3 { span - 1 } else { 0 });
                if leaf.function == 4 {
                    set_field(&mut leaf.eax, 26, 6, ids - 1);
                }
            }
            0x8000_0008 if amd => leaf.ecx = id_bits << 12 | (cores - 1),
            // The extended APIC id, a core id with one thread, and the only node.
            0x8000_001e => [leaf.eax, leaf.ebx, leaf.ecx] = [id, id, 0],
            _ => {}
        }
    }

    for function in LEVEL_LEAVES {
        if leaves.iter().any(|leaf| leaf.function == function) {
            leaves.retain(|leaf| leaf.function != function);
            let level = |index, kind: u32, shift, processors| kvm_cpuid_entry2 {
                function,
                index,
                flags: KVM_CPUID_FLAG_SIGNIFCANT_INDEX,
                eax: shift,
                ebx: processors,
                ecx: kind << 8 | index,
                edx: id,
                ..Default::default()
            };
            // Threads, cores, and the end of the list.
            leaves.extend([level(0, 1, 0, 1), level(1, 2, id_bits, cores), level(2, 0, 0, 0)]);
        }
    }
}

fn set_field(register: &mut u32, shift: u32, width: u32, value: u32) {
    let mask = ((1 << width) - 1) << shift;
    *register = *register & !mask | value << shift & mask;
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Core 2 of 3, on a host whose own topology has set every bit.
    fn describe_on(amd: bool, host: &[(u32, u32, u32)]) -> impl Fn(u32, u32) -> [u32; 4] + use<> {
        let leaf = |&(function, index, eax)| kvm_cpuid_entry2 {
            function,
            index,
            eax,
            ebx: !0,
            ecx: !0,
            ..Default::default()
        };
        let mut leaves = host.iter().map(leaf).collect();
        describe(&mut leaves, amd, 2, 3);
        move |function, index| {
            let leaf = leaves.iter().find(|it| (it.function, it.index) == (function, index));
            leaf.map(|leaf| [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx]).unwrap()
        }
    }

    #[test]
    fn intel_leaves_agree_on_one_package() {
        let host = [(1, 0, 0), (4, 0, 0xffff_c021), (4, 3, 0xffff_c063), (4, 4, 0), (0x1f, 0, 0)];
        let cpuid = describe_on(false, &host);
        assert_eq!(cpuid(1, 0)[1], 0x0204_ffff);
        assert_eq!(cpuid(4, 0)[0], 3 << 26 | 0x21, "level 1 is private");
        assert_eq!(cpuid(4, 3)[0], 3 << 26 | 3 << 14 | 0x63, "level 3 is shared");
        assert_eq!(cpuid(4, 4)[0], 0);
        assert_eq!(cpuid(0x1f, 0), [0, 1, 0x100, 2]);
        assert_eq!(cpuid(0x1f, 1), [2, 3, 0x201, 2]);
        assert_eq!(cpuid(0x1f, 2), [0, 0, 2, 2]);
    }

    #[test]
    fn amd_leaves_agree_on_one_package() {
        let host =
            [(1, 0, 0), (0x8000_0008, 0, 0), (0x8000_001d, 3, 0x3_c063), (0x8000_001e, 0, 9)];
        let cpuid = describe_on(true, &host);
        assert_eq!(cpuid(1, 0)[1], 0x0203_ffff);
        assert_eq!(cpuid(0x8000_0008, 0)[2], 0x2002);
        assert_eq!(cpuid(0x8000_001d, 3)[0], 2 << 14 | 0x63);
        assert_eq!(cpuid(0x8000_001e, 0), [2, 2, 0, 0]);
    }
}
