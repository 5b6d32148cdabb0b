{
  global: SluiceCudaPluginV4;
  local: *;
};
