//! Changes under neighbours, disks and kube-proxies that misbehave.
