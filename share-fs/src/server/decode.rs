//! Reads the arguments of a FUSE request. A request that is too short or malformed fails with `EINVAL`.

use rustix::io::Errno;
use zerocopy::FromBytes;

use crate::name::Name;
use crate::{Request, Result};

/// The most bytes of strings in one request: a name and a symlink's target, each with its NUL.
const MAX_STRINGS: usize = 1025 + 4096;

/// Reads the next fixed-size argument.
pub(super) fn read_struct<T: FromBytes>(request: &mut impl Request) -> Result<T> {
    T::read_from_io(request).map_err(|_| Errno::INVAL)
}

/// Reads the rest of the request as `N` strings that each end in NUL.
pub(super) fn read_strings<const N: usize>(request: &mut impl Request) -> Result<[Vec<u8>; N]> {
    if request.remaining() > MAX_STRINGS {
        return Err(Errno::NAMETOOLONG);
    }
    let mut bytes = vec![0; request.remaining()];
    request.read_exact(&mut bytes).map_err(|_| Errno::INVAL)?;
    let strings = bytes.strip_suffix(&[0]).ok_or(Errno::INVAL)?.split(|byte| *byte == 0);
    strings.map(<[u8]>::to_vec).collect::<Vec<_>>().try_into().map_err(|_| Errno::INVAL)
}

/// Reads the rest of the request as one file name.
pub(super) fn read_name(request: &mut impl Request) -> Result<Name> {
    let [name] = read_strings(request)?;
    Name::new(&name)
}
