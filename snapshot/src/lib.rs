//! DSec's memory images and userfaultfd pager.
