//! Backups that earlier releases wrote, restored by this one.

use proxyshift_lab::{Backend, Sandbox, fixture};
use proxyshift_stored::fixtures;

use crate::scenes::rules;

const ID: &str = "00001-20260101T000000Z";

/// Puts a node in the state that followed the cleanup, and restores each version of the backup with this name.
fn assert_restores(name: &str, mode: &str, backend: Backend, sandbox: fn() -> Sandbox) {
    let latest = std::fs::read_dir(fixture("stored/backup")).unwrap().count() as u32;
    let mut backups = fixtures("backup", latest);
    backups.retain(|backup| backup.path.ends_with(name));
    assert_eq!(backups.len() as u32, latest, "a version has no backup named {name}");

    for backup in backups {
        let sandbox = sandbox();
        let node = sandbox.backend(backend);
        node.sh(&format!(r#"cd "$FIXTURES/stored/nodes"; . ./{mode}.sh; . ./neighbours.sh"#));
        let before = rules(&node);
        node.proxyshift(&format!("--state-dir other cleanup --mode {mode} --apply")).success();

        backup.install(&node.write(&format!("state/backups/{ID}"), ""));
        node.write("boot", backup.json()["boot_id"].as_str().unwrap());
        let objects = backup.json()["plan"]["remove"].as_array().unwrap().len();
        node.try_sh("unshare -m sh -ec 'mount --bind boot /proc/sys/kernel/random/boot_id; proxyshift --state-dir state restore'")
            .success()
            .says(&format!("Restored {objects} objects from backup {ID}"));
        rules(&node).assert_same(&before);
    }
}

#[test]
#[ignore = "needs root"]
fn backups_of_iptables_and_nftables_modes_come_back() {
    assert_restores("iptables-legacy", "iptables", Backend::Legacy, Sandbox::new);
    assert_restores("iptables-nft", "iptables", Backend::Nft, Sandbox::new);
    assert_restores("nftables", "nftables", Backend::Nft, Sandbox::new);
}

#[test]
#[ignore = "needs root"]
fn backups_of_ipvs_mode_come_back() {
    assert_restores("ipvs", "ipvs", Backend::Nft, Sandbox::with_ipvs);
}
