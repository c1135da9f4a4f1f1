#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    proxyshift_kube_proxy::fuzzing::metrics(bytes);
});
