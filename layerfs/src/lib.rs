//! DSec's chunk store, image import and EROFS layers.
