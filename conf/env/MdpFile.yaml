name: MdpFile
