//! The memory limit of the container that the process runs in.

use std::path::Path;

/// The lowest limit on this process's control group and those above it.
pub fn container_memory_limit() -> Option<u64> {
    lowest_limit(&std::fs::read_to_string("/proc/self/cgroup").ok()?, Path::new("/sys/fs/cgroup"))
}

fn lowest_limit(membership: &str, mount: &Path) -> Option<u64> {
    let mut limits = Vec::new();
    for line in membership.lines() {
        let Some((controllers, group)) = line.split_once(':').and_then(|(_, rest)| rest.split_once(':')) else {
            continue;
        };
        let (root, files) = match controllers {
            "" => (mount.to_owned(), &["memory.max", "memory.high"][..]),
            _ if controllers.split(',').any(|name| name == "memory") => {
                (mount.join("memory"), &["memory.limit_in_bytes"][..])
            }
            _ => continue,
        };
        // A container often sees only its own group, mounted as the root, so missing folders are passed over.
        for folder in Path::new(group.trim_start_matches('/')).ancestors() {
            let read = |file| std::fs::read_to_string(root.join(folder).join(file)).ok()?.trim().parse::<u64>().ok();
            limits.extend(files.iter().filter_map(read));
        }
    }
    // Version 1 spells "no limit" as a huge number.
    limits.into_iter().min().filter(|&limit| limit < 1 << 60)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_limit_on_the_way_up_counts() {
        let mount = tempfile::tempdir().unwrap();
        for (file, text) in [
            ("a/b/memory.max", "max\n"),
            ("a/memory.max", "5000\n"),
            ("memory/memory.limit_in_bytes", "7000\n"),
            ("free/memory/memory.limit_in_bytes", "9223372036854771712\n"),
        ] {
            let path = mount.path().join(file);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        assert_eq!(lowest_limit("0::/a/b\n", mount.path()), Some(5000));
        assert_eq!(lowest_limit("5:cpu:/\n4:memory:/docker/1f\n", mount.path()), Some(7000));
        assert_eq!(lowest_limit("4:memory:/\n0::/\n", &mount.path().join("free")), None);
    }
}
