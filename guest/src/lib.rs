//! DSec's containers and microVMs behind one interface.
