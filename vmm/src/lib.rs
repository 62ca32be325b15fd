//! Virtio devices and the machines that carry them.
